"""The built scripts and style sheets."""

from __future__ import annotations

from importlib.resources import files

from markupsafe import Markup

from workbench.errors import WorkbenchError


def asset(name: str) -> Markup:
    path = files("workbench.views") / "static" / name
    if not path.is_file():
        raise WorkbenchError(
            f"The renderer is not built ({name} is missing). In a checkout, run `make setup`, or "
            "`npm ci && npm run build` in extensions/graph-view."
        )
    return Markup(path.read_text(encoding="utf-8"))


def plotly_script() -> Markup:
    from plotly.offline import get_plotlyjs

    return Markup(get_plotlyjs())
