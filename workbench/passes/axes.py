"""Ops that can run in any layout, and what must change in each when its axes are permuted."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from workbench.graph import nodes
from workbench.graph.nodes import attribute, constant, dims, input_of, is_constant, op_of
from workbench.passes import qdq
from workbench.passes.rewriter import Rewriter

Perm = tuple[int, ...]

UNARY = (
    "Abs", "Cast", "Ceil", "Celu", "Clip", "Cos", "Elu", "Erf", "Exp", "Floor", "Gelu", "HardSigmoid", "HardSwish",
    "Identity", "LeakyRelu", "Log", "Mish", "Neg", "Not", "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign",
    "Sin", "Softplus", "Softsign", "Sqrt", "Tanh", "ThresholdedRelu",
)  # fmt: skip
REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2")
_BROADCASTING = (
    "Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Sum", "Mean", "PRelu", "Where", "Equal", "Less", "Greater",
    "LessOrEqual", "GreaterOrEqual", "And", "Or",
)  # fmt: skip
_DEFAULT_AXIS = {"Concat": 0, "Split": 0, "Softmax": -1, "LogSoftmax": -1}
_AXES_INPUT = {"Pad": 3, "Slice": 3, **dict.fromkeys(REDUCTIONS, 1)}


def inverse(perm: Sequence[int]) -> Perm:
    return tuple(np.argsort(perm).tolist())


def perm_of(transpose: ir.Node) -> Perm | None:
    shape = dims(transpose.inputs[0])
    perm = attribute(transpose, "perm", None if shape is None else range(len(shape))[::-1])
    return None if perm is None else tuple(perm)


def reduced_axes(node: ir.Node) -> list[int] | None:
    """The axes of a reduction, counted from the front, if they are given and constant."""
    axes, shape = constant(input_of(node, 1)), dims(node.inputs[0])
    return None if axes is None or not axes.size or not shape else sorted((axes.reshape(-1) % len(shape)).tolist())


def data_inputs(node: ir.Node) -> list[int] | None:
    """The inputs that are laid out like the outputs. None if the node works in only one layout."""
    op, rank = op_of(node), len(dims(node.outputs[0]) or ())
    if rank < 2:
        return None
    if op in _BROADCASTING or op == "Concat":
        shapes = [dims(value) for value in node.inputs]
        sized = [i for i, shape in enumerate(shapes) if shape is None or len(shape) == rank or set(shape) - {1}]
        fits = all(is_constant(node.inputs[i]) or len(shapes[i] or ()) == rank for i in sized)
        return sized if fits else None
    if op in REDUCTIONS:
        movable = attribute(node, "keepdims", 1) and reduced_axes(node) is not None
    elif op in _AXES_INPUT:
        movable = is_constant(input_of(node, 3) or node.inputs[1])
    elif op in nodes.QDQ_OPS:
        movable = qdq.grid(node) is not None and nodes.stored_source(node.inputs[0]) is None
    else:
        movable = op in UNARY or op in _DEFAULT_AXIS
    return [0] if movable and len(dims(node.inputs[0]) or ()) == rank else None


def permute(rewriter: Rewriter, node: ir.Node, perm: Perm) -> None:
    """Make a node name the axes of `Transpose(x, perm)` where it named those of `x`."""
    op, new_axis = op_of(node), np.array(inverse(perm))
    if op in _DEFAULT_AXIS:
        rewriter.set_attributes(node, axis=int(new_axis[attribute(node, "axis", _DEFAULT_AXIS[op])]))
    elif op in _AXES_INPUT:
        axes, first = constant(input_of(node, _AXES_INPUT[op])), constant(node.inputs[1])
        if axes is not None:
            rewriter.set_constant(node, _AXES_INPUT[op], new_axis[axes].astype(axes.dtype), "axes")
        elif first is not None and op == "Pad":
            rewriter.set_constant(node, 1, first.reshape(2, -1)[:, perm].reshape(-1), "pads")
        elif first is not None:
            rewriter.set_constant(node, 3, new_axis[: first.size].astype(first.dtype), "axes")
