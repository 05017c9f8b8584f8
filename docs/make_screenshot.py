"""Take the README's screenshot in real JupyterLab: `python -m docs.make_screenshot`."""

import io
import tempfile
from pathlib import Path

from PIL import Image

from tests.browser import Lab, expect, node, open_chromium, serve_lab

CELL = """import workbench as wb

bench = wb.load_demo(target="ethos-u55-128")
bench.recipe = bench.recipe.quantize("head.fc1", weights=wb.Scheme(bits=5))
bench"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, open_chromium() as chromium, serve_lab(Path(folder)) as server:
        lab = Lab(chromium, server, width=1360, height=940, device_scale_factor=1.5)
        page = lab.open(CELL)
        lab.settle()
        page.get_by_label("colour by").select_option("error: own SQNR")
        node(page, "block.depthwise").click()
        expect(page.locator(".qw-inspector h3")).to_have_text("block.depthwise")
        lab.settle()
        expect(page.locator(".qw-handle").first).to_be_visible()
        page.evaluate("document.activeElement.blur()")
        page.mouse.move(0, 0)
        shot = page.locator(".qw-screen").screenshot()
        lab.close()
    Image.open(io.BytesIO(shot)).convert("RGB").save(Path(__file__).with_name("screenshot.png"), optimize=True)


if __name__ == "__main__":
    main()
