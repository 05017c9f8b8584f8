"""Quant Workbench: from a trained float model to a quantized one that you understand and can ship.

The names below are public, and so are `workbench.qat.torch`, `workbench.qat.keras` and `workbench.conformance`.
Each loads on first use, so that `import workbench` is instant.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

_HOMES = {
    "bench": ["Bench"],
    "errors": ["AccuracyWarning", "WorkbenchError"],
    "loading": ["diff", "load", "load_demo", "op_frequencies"],
    "passes.padding": ["explicit_padding"],
    "quant": ["cases"],
    "quant.calibrators": ["MSE", "Entropy", "MinMax", "Percentile"],
    "quant.recipe": ["Recipe"],
    "quant.refinements": ["CorrectBias", "Equalize", "OptimizeRounding"],
    "quant.scheme": ["Scheme"],
    "quant.stats": ["Stats"],
    "quant.target": ["OpRule", "Target"],
    "quant.targets.ethos_u": ["EthosU"],
    "views.compare": ["compare"],
    "views.padding": ["padding_explorer"],
}
_HOME_OF = {name: f"workbench.{home}" for home, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("quant-workbench")
    if name in ("conformance", "qat"):
        return import_module(f"workbench.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    home = _HOME_OF[name]
    return import_module(f"{home}.{name}") if name == "cases" else getattr(import_module(home), name)


def __dir__() -> list[str]:
    return __all__
