"""What several suites share: kinds of padding, fused activations, and ops that a target leaves in float."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from workbench.conformance.builder import Op
from workbench.conformance.suite import Expected

Sizes = tuple[int, ...]

PADDINGS = ["VALID", "SAME_UPPER", "SAME_LOWER", "even", "uneven"]
_CLIPS = {"relu6": (0.0, 6.0), "clip": (-1.0, 1.0)}


def padding_attributes(padding: str, rank: int) -> dict[str, Any]:
    """`even` and `uneven` are explicit; any other word is one of ONNX's `auto_pad` modes."""
    explicit = {"even": [1] * 2 * rank, "uneven": [*[1, 0][:rank], *[0, 1][:rank]]}
    return {"pads": explicit[padding]} if padding in explicit else {"auto_pad": padding}


def activate(op: Op, value: str, activation: str) -> None:
    if activation in _CLIPS:
        op.node("Clip", value, *_CLIPS[activation])
    elif activation == "relu":
        op.node("Relu", value)


def unless_in_table(op_type: Callable[[Any], str]) -> Expected:
    return Expected(
        "The target has no integer kernel for this op.",
        lambda case: op_type(case) not in case.target.ops,
        stage="quantize",
        match="no integer kernel",
    )
