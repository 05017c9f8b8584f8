"""The spellings of HardSwish: onnxscript's rules, and the forms that Keras and hand-written modules add."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter import pattern
from onnxscript.rewriter.rules.common import fuse_hardswish_rules

from workbench.graph.nodes import attribute, constant, op_of

_WANTED = {"bias": 3, "clip_min": 0, "clip_max": 6, "divisor": 6, "factor": 1 / 6, "alpha": 1 / 6, "beta": 0.5}
_DEFAULTS = {"alpha": 0.2, "beta": 0.5}


def match_hard_swish(rules: list[Any], model: ir.Model, last: ir.Node) -> ir.Value | str | None:
    """`x` if `last` computes `HardSwish(x)`, the reason if only a constant is off, and otherwise None."""
    # The tracer also keeps matches whose constants a rule turns down, and those are our near matches.
    tracer = pattern.MatchingTracer()
    for rule in rules:
        rule.match(model, last.graph, last, check_nodes_are_removable=False, tracer=tracer)
    for info in (info for infos in tracer.best_matches_map.values() for info in infos):
        found = info.match_result
        # The set also has a rule for a bare HardSigmoid, which we leave in ops that have integer kernels.
        if info.status == pattern.MatchStatus.NO_MATCH or all(op_of(node) != "Mul" for node in found.nodes):
            continue
        numbers = {name: constant(value) for name, value in found.bindings.items() if name in _WANTED}
        for node in found.nodes:
            if op_of(node) == "HardSigmoid":
                numbers = {name: np.array(attribute(node, name, default)) for name, default in _DEFAULTS.items()}
        for name, array in numbers.items():
            if array is None or array.size != 1 or abs(array.item() - _WANTED[name]) > 1e-5 * _WANTED[name]:
                return f"it has the form of a HardSwish, but its {name.replace('_', ' ')} is not {_WANTED[name]:g}"
        return found.bindings["x"]
    return None


def _gate(op: Any, x: Any, bias: Any, clip_min: Any, clip_max: Any) -> Any:
    return op.Clip(x + bias, clip_min, clip_max)


def hard_swish_rules() -> list[Any]:
    """A rule holds the state of its match, so each run of the pass needs its own."""
    forms = (
        lambda op, x, bias, clip_min, clip_max, divisor: x * (_gate(op, x, bias, clip_min, clip_max) / divisor),
        lambda op, x, bias, clip_min, clip_max, factor: x * (_gate(op, x, bias, clip_min, clip_max) * factor),
        lambda op, x, bias, clip_min, clip_max, factor: (x * _gate(op, x, bias, clip_min, clip_max)) * factor,
    )
    own = [pattern.RewriteRule(form, lambda op, x, **_: op.HardSwish(x)) for form in forms]
    return [*fuse_hardswish_rules(), *pattern.RewriteRuleSet(own, commute=True)]
