"""The Python blocks of each page run in order, in an empty folder, unless `<!-- not run -->` stands above them."""

import re
import shlex
import shutil
import subprocess
import sys
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.corpus import CHECKOUT
from workbench import cli, demo

PAGES = sorted([*CHECKOUT.glob("README.md"), *CHECKOUT.glob("docs/*.md")])
RUN_STDIN = "import sys; exec(compile(sys.stdin.buffer.read(), sys.argv.pop(), 'exec'))"


def examples(text):
    """The page's code, on the lines where the page has it, so that a traceback points into the page."""
    source, code = text.splitlines(), ""
    for token in MarkdownIt().parse(text):
        if token.type == "fence" and token.info.strip() in ("python", "py"):
            start = token.map[0]
            if not "\n".join(source[:start]).rstrip().endswith("<!-- not run -->"):
                code += "\n" * (start + 1 - code.count("\n")) + token.content
    return code


def test_examples_are_found_on_their_own_lines():
    page = "```python\na = 1\n```\n<!-- not run -->\n```python\nb = 2\n```\n- item\n\n  ```python\n  c = 3\n  ```\n"
    assert {n: line for n, line in enumerate(examples(page).splitlines(), 1) if line} == {2: "a = 1", 11: "c = 3"}


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p.read_text("utf-8"))], ids=lambda page: page.stem)
def test_the_examples_of_a_page_run(page, tmp_path):
    code = examples(page.read_text("utf-8")).encode()
    result = subprocess.run([sys.executable, "-c", RUN_STDIN, page], input=code, cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-4000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_of_a_page_lead_to_files(page):
    html = MarkdownIt().render(page.read_text("utf-8"))
    links = [urlsplit(link) for link in re.findall(r'<(?:a href|img src)="([^"]*)"', html)]
    assert [link.path for link in links if not link.scheme and not (page.parent / unquote(link.path)).exists()] == []


def test_the_commands_of_the_cli_page_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file in (demo.MODEL, demo.SAMPLES):
        shutil.copy(file, tmp_path)
    tokens = MarkdownIt().parse((CHECKOUT / "docs/cli.md").read_text("utf-8"))
    commands = [shlex.split(line) for token in tokens if token.info == "sh" for line in token.content.splitlines()]
    assert {(command[0], cli.main(command[1:])) for command in commands} == {("workbench", 0)}
