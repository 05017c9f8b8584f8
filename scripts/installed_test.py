"""What `check-install` asks of a fresh install, with nothing but the installed files to go on."""

import shutil

from tests.browser import expect, node
from workbench import demo


def test_the_widget_shows_and_answers_a_click(lab):
    page = lab.open("import workbench as wb\nbench = wb.load_demo()\nbench")
    lab.settle()
    node(page.locator(".qw-live"), "stem.conv").click()
    lab.expect("bench.selection", ["stem.conv"])


def test_the_extension_is_enabled(lab):
    shutil.copy(demo.MODEL, lab.server.root)
    lab.goto(f"lab/tree/{demo.MODEL.name}")
    expect(node(lab.page.locator(".qw-lab-viewer"), "stem.conv")).to_be_visible()
