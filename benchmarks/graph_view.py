"""First paint and panning of a 10,000-node graph, in real JupyterLab: `python -m benchmarks.graph_view`."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import psutil

from tests.browser import Lab, expect, open_chromium, serve_lab

SETUP = """
import os, time
import workbench as wb
from tests.networks.blocks import residual_blocks
model, load = residual_blocks(2000, scoped={scoped}), wb.load
start = time.process_time()
bench = load(model)
loading = time.process_time() - start
"""
FRAMES = 180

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

PAN = """async (frames) => {
    const surface = document.querySelector(".qw-surface");
    surface.closest(".qw-canvas").focus();
    await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
    const start = performance.now();
    for (let frame = 0; frame < frames; frame++) {
        surface.dispatchEvent(new WheelEvent("wheel", { deltaY: frame < frames / 2 ? 30 : -30, cancelable: true }));
        await new Promise(requestAnimationFrame);
    }
    return (1000 * frames) / (performance.now() - start);
}"""


def page_clock(lab: Lab) -> Callable[[], float]:
    """The page's CPU time, which other work on the machine does not inflate."""
    tools = lab.context.new_cdp_session(lab.page)
    tools.send("Performance.enable")
    return lambda: next(
        m["value"] for m in tools.send("Performance.getMetrics")["metrics"] if m["name"] == "ProcessTime"
    )


def first_paint(lab: Lab) -> str:
    page, kernel = page_clock(lab), psutil.Process(lab.value("os.getpid()"))
    before = page() + sum(kernel.cpu_times()[:2])
    seconds = lab.page.evaluate(FIRST_PAINT)
    return f"{seconds:.1f} s ({sum(kernel.cpu_times()[:2]) + page() - before:.1f} s)"


def pan(lab: Lab) -> str:
    page = page_clock(lab)
    before = page()
    rate = lab.page.evaluate(PAN, FRAMES)
    return f"{rate:.0f} ({(page() - before) / FRAMES * 1000:.0f} ms)"


def measure(lab: Lab, scoped: bool) -> str:
    page = lab.open("")
    lab.run(SETUP.format(scoped=scoped))
    cells = ["in scopes" if scoped else "flat", f"{lab.value('loading'):.1f} s", first_paint(lab)]
    lab.settle()
    expect(page.locator(".qw-still [data-figure]").first).to_be_attached()
    if scoped:
        page.get_by_role("button", name="Open all scopes").click()
    for steps in (0, 4, 8):
        for _ in range(steps):
            page.keyboard.press("-")
        cells.append(pan(lab))
    lab.close()
    return f"| {' | '.join(cells)} |"


def main() -> None:
    print("| 10,000 nodes | `wb.load`, CPU | first paint (CPU) | frames a second (CPU), close | mid zoom | afar |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder, open_chromium() as chromium, serve_lab(Path(folder)) as server:
        for scoped in (True, False):
            print(measure(Lab(chromium, server), scoped), flush=True)


if __name__ == "__main__":
    main()
