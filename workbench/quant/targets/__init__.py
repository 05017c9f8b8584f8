"""The built-in targets, by name."""

from __future__ import annotations

from workbench.errors import RecipeError, did_you_mean
from workbench.quant.target import Target
from workbench.quant.targets import ethos_u, litert
from workbench.quant.targets.onnxruntime import ONNXRUNTIME
from workbench.quant.targets.tensorrt import TENSORRT

TARGETS: dict[str, Target] = {
    target.name: target for target in (ONNXRUNTIME, TENSORRT, *litert.TARGETS, *ethos_u.TARGETS)
}


def find_target(target: str | Target) -> Target:
    if isinstance(target, Target):
        return target
    if not isinstance(target, str) or target not in TARGETS:
        raise RecipeError(
            f"There is no target {target!r}.{did_you_mean(str(target), TARGETS)} The targets are {', '.join(TARGETS)}."
        )
    return TARGETS[target]
