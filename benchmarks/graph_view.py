"""First paint and panning of a 10,000-node graph, in real JupyterLab: `python -m benchmarks.graph_view`."""

import tempfile
from pathlib import Path

from tests.browser import Lab, open_chromium, serve_lab

SETUP = """
import workbench as wb
from tests.networks.blocks import residual_blocks
bench = wb.load(residual_blocks(2000, scoped={scoped}))
"""

FIRST_PAINT = """async () => {
    const notebook = jupyterapp.shell.currentWidget.content;
    notebook.activeCell.model.sharedModel.setSource("bench");
    const start = performance.now();
    jupyterapp.commands.execute("notebook:run-cell");
    do await new Promise(requestAnimationFrame);
    while (!document.querySelector(".qw-surface [data-name]"));
    await new Promise(requestAnimationFrame);
    return (performance.now() - start) / 1000;
}"""

PAN = """async () => {
    const surface = document.querySelector(".qw-surface");
    surface.closest(".qw-canvas").focus();
    const start = performance.now();
    for (let frame = 0; frame < 180; frame++) {
        surface.dispatchEvent(new WheelEvent("wheel", { deltaY: frame < 90 ? 30 : -30, cancelable: true }));
        await new Promise(requestAnimationFrame);
    }
    return 180000 / (performance.now() - start);
}"""


def measure(lab: Lab, scoped: bool) -> str:
    page = lab.open("")
    lab.run(SETUP.format(scoped=scoped))
    seconds = page.evaluate(FIRST_PAINT)
    lab.settle()
    if scoped:
        page.get_by_role("button", name="Open all scopes").click()
    rates = [page.evaluate(PAN)]
    for steps in (4, 8):
        for _ in range(steps):
            page.keyboard.press("-")
        rates.append(page.evaluate(PAN))
    lab.close()
    return f"| {'in scopes' if scoped else 'flat'} | {seconds:.1f} s | " + " | ".join(f"{r:.0f}" for r in rates) + " |"


def main() -> None:
    print("| 10,000 nodes | first paint | frames a second, close | at mid zoom | from afar |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, open_chromium() as chromium, serve_lab(Path(folder)) as server:
        for scoped in (True, False):
            print(measure(Lab(chromium, server), scoped), flush=True)


if __name__ == "__main__":
    main()
