"""Dense layers, on one row or a batch, and products of two activations."""

from __future__ import annotations

from workbench.conformance.builder import Op
from workbench.conformance.suite import Suite
from workbench.conformance.suites.parts import Sizes, activate


def _dense(op: Op, form: str, input: Sizes, units: int, bias: bool, activation: str) -> None:
    x, features = op.input(input), input[-2 if form == "weights first" else -1]
    weights = op.random((features, units)) * op.random([units], 0.1, 1)
    offsets = op.random([units]) if bias else None
    if form == "Gemm":
        result = op.node("Gemm", x, weights, offsets)
    elif form == "Gemm transposed":
        result = op.node("Gemm", x, weights.T, offsets, transB=1, alpha=0.5, beta=2.0)
    elif form == "weights first":
        result = op.node("MatMul", weights.T, x)
    else:
        result = op.node("MatMul", x, op.input((*input[:-2], *weights.shape)) if form == "two inputs" else weights)
        result = op.node("Add", result, offsets) if bias else result
    activate(op, result, activation)


_ROWS = [(1, 16), (4, 16), (7, 33)]
_BATCHES = [(1, 5, 16), (3, 4, 16), (2, 3, 5, 8)]
_LAYER = {"units": [3, 16], "bias": [False, True], "activation": ["none", "relu"]}

SUITES = (
    Suite(
        "dense",
        _dense,
        [
            {"form": ["Gemm", "Gemm transposed"], "input": _ROWS, **_LAYER},
            {"form": "MatMul", "input": [(16,), (4, 16), *_BATCHES], **_LAYER},
            {"form": ["weights first", "two inputs"], "input": [(4, 16), *_BATCHES], **_LAYER, "bias": False,
             "activation": "none"},
        ],
    ),
)  # fmt: skip
