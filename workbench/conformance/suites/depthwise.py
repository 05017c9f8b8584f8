"""Depthwise convolution in NHWC, on the grids that TensorFlow Lite tests its own converter with."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from workbench.conformance.builder import Op
from workbench.conformance.references import TensorFlow
from workbench.conformance.suite import Expected, Suite

Pair = tuple[int, int]

_SMALL = (1, 3, 4, 3)
_WIDE = {
    "input": [_SMALL, (1, 10, 10, 3)],
    "filter": [(1, 1), (1, 2), (3, 3)],
    "stride": [(1, 1), (3, 3)],
    "dilation": [(1, 1), (3, 2), (2, 2)],
    "multiplier": [1, 2],
    "padding": ["SAME", "VALID"],
    "filter_is": "constant",
}
_EITHER = {"filter_is": ["constant", "an input"], "mode": "float"}
_GRIDS: list[dict[str, Any]] = [
    {**_WIDE, **_EITHER},
    {**_WIDE, **_EITHER, "input": _SMALL, "filter": (1, 1), "stride": (1, 2), "rate": 2, "dilation": [(1, 1), (2, 2)],
     "multiplier": 2, "padding": "SAME"},
    {**_WIDE, "mode": "int8"},
    {**_WIDE, "input": (1, 3, 3, 3000), "filter": (3, 3), "stride": (1, 1), "dilation": (1, 1), "multiplier": 1,
     "padding": "VALID", "mode": "int8"},
    {**_WIDE, "input": _SMALL, "filter": (1, 2), "stride": (3, 3), "dilation": (3, 2), "multiplier": 1, "mode": "16x8"},
]  # fmt: skip


def _depthwise(
    op: Op,
    *,
    dilated: bool,
    input: tuple[int, int, int, int],
    filter: Pair,
    stride: Pair,
    dilation: Pair,
    multiplier: int,
    padding: str,
    filter_is: str,
    rate: int = 1,
) -> TensorFlow | None:
    channels = input[3]
    dilation = (rate, rate) if rate > 1 else dilation if dilated else (1, 1)
    image = op.input(input)
    weights = (op.random if filter_is == "constant" else op.input)((*filter, channels, multiplier))
    flat = op.node("Reshape", weights, [*filter, 1, channels * multiplier])
    operands = op.node("Transpose", image, perm=(0, 3, 1, 2)), op.node("Transpose", flat, perm=(3, 2, 0, 1))
    auto_pad = "SAME_UPPER" if padding == "SAME" else "VALID"
    result = op.node("Conv", *operands, group=channels, strides=stride, dilations=dilation, auto_pad=auto_pad)
    op.node("Transpose", result, perm=(0, 2, 3, 1))
    if rate == 1 and max(stride) > 1 and max(dilation) > 1:
        return None  # TensorFlow does not define a stride together with a dilation
    return TensorFlow("nn.depthwise_conv2d", image, weights, [1, *stride, 1], padding, dilations=list(dilation))


def _is_empty(case: Any) -> bool:
    span = (np.array(case.filter) - 1) * case.dilation + 1
    return case.padding == "VALID" and bool((span > case.input[1:3]).any())


_UNEQUAL_STRIDES = Expected(
    "TensorFlow has no depthwise convolution with unequal strides, so there is no reference.",
    lambda case: case.stride == (1, 2),
    stage="reference",
    match="equal length strides",
)
_EMPTY = Expected(
    "The dilated filter is larger than the input, so the output is empty and the model is refused.",
    _is_empty,
    stage="load",
    match="empty",
)

SUITES = (
    Suite("depthwise", partial(_depthwise, dilated=False), _GRIDS, expected=[_UNEQUAL_STRIDES]),
    Suite("depthwise-dilated", partial(_depthwise, dilated=True), _GRIDS, expected=[_UNEQUAL_STRIDES, _EMPTY]),
)
