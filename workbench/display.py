"""The hook through which `views` draws values that lie below it."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from workbench import jobs


class Displayable:
    """A value whose notebook form is registered in `workbench.views.display`, which loads on first display."""

    def _repr_mimebundle_(self, **_: Any) -> Any:
        return import_module("workbench.views.display").mimebundle(self)

    def _ipython_display_(self) -> None:
        with jobs.without_garbage_collection():
            views = import_module("workbench.views.display")
        views.show(self)
