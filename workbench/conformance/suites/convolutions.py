"""Convolution, transposed convolution, and a Pad before a window."""

from __future__ import annotations

from workbench.conformance.builder import Op
from workbench.conformance.suite import Suite
from workbench.conformance.suites.parts import PADDINGS, Sizes, activate, padding_attributes


def _conv(
    op: Op, input: Sizes, kernel: Sizes, stride: Sizes, dilation: Sizes, padding: str, groups: int, activation: str
) -> None:
    # Channels of unlike size, so that one channel's scale will not do for another.
    weights = op.random((8, input[1] // groups, *kernel)) * op.random((8, 1, *[1] * len(kernel)), 0.1, 1)
    window = {"strides": stride, "dilations": dilation, **padding_attributes(padding, len(kernel))}
    activate(op, op.node("Conv", op.input(input), weights, op.random([8]), group=groups, **window), activation)


def _transposed(
    op: Op, input: Sizes, kernel: Sizes, stride: Sizes, dilation: Sizes, padding: str, groups: int, extra: int
) -> None:
    weights = op.random((input[1], 4 // groups, *kernel)) * op.random((4 // groups, *[1] * len(kernel)), 0.1, 1)
    window = {"strides": stride, "dilations": dilation, **padding_attributes(padding, len(kernel))}
    window["output_padding"] = [extra] * len(kernel)
    op.node("ConvTranspose", op.input(input), weights, op.random([4]), group=groups, **window)


def _pad_then(op: Op, then: str, pads: Sizes, fill: str | float, kernel: int, stride: int, padding: str) -> None:
    top, left, bottom, right = pads
    mode, value = (fill, None) if isinstance(fill, str) else ("constant", fill)
    padded = op.node("Pad", op.input((1, 4, 7, 8)), [0, 0, top, left, 0, 0, bottom, right], value, mode=mode)
    window = {"kernel_shape": (kernel, kernel), "strides": (stride, stride), **padding_attributes(padding, 2)}
    if then.endswith("Pool"):
        op.node(then, padded, **window)
    else:
        groups = 4 if then == "depthwise" else 1
        op.node("Conv", padded, op.random((4, 4 // groups, kernel, kernel)), op.random([4]), group=groups, **window)


_IMAGE = {
    "input": (1, 4, 9, 10),
    "kernel": (3, 3),
    "stride": (1, 1),
    "dilation": (1, 1),
    "padding": "even",
    "groups": 1,
}
_SIGNAL = {**_IMAGE, "input": (1, 4, 11), "kernel": (3,), "stride": [(1,), (2,)], "dilation": [(1,), (2,)]}
_SMALL_IMAGE = {**_IMAGE, "input": (1, 4, 4, 5), "extra": 0}
_PADS = {
    "pads": [(1, 1, 1, 1), (0, 0, 1, 1), (2, 0, 0, 3)],
    "fill": 0.0,
    "kernel": 3,
    "stride": [1, 2],
    "padding": "VALID",
}

SUITES = (
    Suite(
        "conv",
        _conv,
        [
            {**_IMAGE, "kernel": [(1, 1), (3, 3), (2, 4)], "stride": [(1, 1), (2, 2), (1, 3), (4, 4)],
             "dilation": [(1, 1), (2, 1)], "padding": PADDINGS, "activation": "none"},
            {**_IMAGE, "input": [(1, 4, 9, 10), (2, 4, 5, 5)], "groups": [1, 2, 4],
             "activation": ["relu", "relu6", "clip"]},
            {**_SIGNAL, "padding": ["SAME_UPPER", "uneven"], "groups": [1, 4], "activation": "none"},
        ],
    ),
    Suite(
        "transposed-conv",
        _transposed,
        [
            {**_SMALL_IMAGE, "kernel": [(2, 2), (3, 3), (4, 3)], "stride": [(1, 1), (2, 2), (2, 1)],
             "padding": PADDINGS},
            {**_SMALL_IMAGE, "stride": [(2, 2), (4, 4)], "dilation": [(1, 1), (2, 2)], "padding": ["VALID", "even"],
             "groups": [1, 2, 4], "extra": [0, 1]},
            {**_SIGNAL, "padding": ["VALID", "uneven"], "extra": 0},
        ],
    ),
    Suite(
        "pad-conv",
        _pad_then,
        [
            {"then": ["conv", "depthwise"], **_PADS, "kernel": [1, 3], "padding": ["VALID", "SAME_UPPER"]},
            {"then": "conv", **_PADS, "fill": [0.5, -3.0, "reflect", "edge"]},
            {"then": ["AveragePool", "MaxPool"], **_PADS},
        ],
    ),
)  # fmt: skip
