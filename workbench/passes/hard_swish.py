"""The spellings of HardSwish: onnxscript's rules, and the forms that Keras and hand-written modules add."""

from __future__ import annotations

from functools import cache
from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import pattern
from onnxscript.rewriter.rules.common import fuse_hardswish_rules

from workbench.graph.nodes import constant

_CONSTANTS = {"bias": 3, "clip_min": 0, "clip_max": 6, "divisor": 6, "factor": 1 / 6}


def match_hard_swish(model: ir.Model, last: ir.Node) -> ir.Value | str | None:
    """`x` if `last` computes `HardSwish(x)`, the reason if only a constant is off, and otherwise None."""
    for rule in _rules():
        found = rule.match(model, last.graph, last, check_nodes_are_removable=False)
        if not found or not _is_gated_product(found.nodes):
            continue
        for name, wanted in _CONSTANTS.items():
            if name in found.bindings:
                array = constant(found.bindings[name])
                if array is None or array.size != 1 or abs(array.item() - wanted) > 1e-5 * wanted:
                    return f"it has the form of a HardSwish, but its {name.replace('_', ' ')} is not {wanted:g}"
        return found.bindings["x"]
    return None


def _is_gated_product(matched: list[ir.Node]) -> bool:
    """onnxscript's set also matches a bare HardSigmoid, which is no faster as one op and has no integer kernel."""
    return len(matched) != 3


def _gate(op: Any, x: Any, bias: Any, clip_min: Any, clip_max: Any) -> Any:
    return op.Clip(x + bias, clip_min, clip_max)


@cache
def _rules() -> list[Any]:
    forms = (
        lambda op, x, bias, clip_min, clip_max, divisor: x * (_gate(op, x, bias, clip_min, clip_max) / divisor),
        lambda op, x, bias, clip_min, clip_max, factor: x * (_gate(op, x, bias, clip_min, clip_max) * factor),
        lambda op, x, bias, clip_min, clip_max, factor: (x * _gate(op, x, bias, clip_min, clip_max)) * factor,
    )
    own = [pattern.RewriteRule(form, lambda op, x, **_: op.HardSwish(x)) for form in forms]
    return [*fuse_hardswish_rules(), *pattern.RewriteRuleSet(own, commute=True)]
