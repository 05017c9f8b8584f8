"""Removing and merging Reshape, Flatten, Squeeze and Unsqueeze."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from workbench.graph import nodes
from workbench.graph.nodes import attribute, constant, dims, op_of
from workbench.passes import axes, qdq
from workbench.passes.rewriter import Rewriter
from workbench.passes.sizes import Sizes

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def remove_reshapes(rewriter: Rewriter) -> None:
    """`Reshape(Reshape(x))` → `Reshape(x)`, also across activations; a Reshape to the shape that `x` has → `x`.

    A Transpose that moves only axes of size 1 counts as a first Reshape. In a Q/DQ graph, a Reshape whose two sides
    are quantized differently stays.
    """
    sizes = Sizes(rewriter.model.graph)
    for node in rewriter.nodes(*_RESHAPES):
        while _merge(rewriter, node, sizes):
            pass
        x = node.inputs[0]
        if x is None or not _keeps_shape(x, node.outputs[0], sizes):
            continue
        if qdq.requantizes(node):
            rewriter.refuse(node, qdq.REQUANTIZES)
        else:
            rewriter.rewrote(node, f"removed a {node.op_type} to the shape that its input has")
            rewriter.bypass(node, x)


def _keeps_shape(x: ir.Value, y: ir.Value, sizes: Sizes) -> bool:
    if x.shape is None or y.shape is None or len(x.shape) != len(y.shape):
        return False
    # The number of elements is kept, so one size that is not known to be equal must be.
    differing = [(a, b) for a, b in zip(sizes.of(x), sizes.of(y), strict=True) if a != b]
    return len(differing) <= 1 and 0 not in sizes.of(x)


def _keeps_order(transpose: ir.Node) -> bool:
    shape, perm = dims(transpose.inputs[0]), axes.perm_of(transpose)
    moved = [axis for axis in perm or () if shape and shape[axis] != 1]
    return shape is not None and moved == sorted(moved)


def _merge(rewriter: Rewriter, node: ir.Node, sizes: Sizes) -> bool:
    between, value = [], node.inputs[0]
    while value is not None and (unary := qdq.producer(value, *axes.UNARY)) and nodes.only_consumer(value):
        between.append(unary)
        value = unary.inputs[0]
    first = (qdq.producer if between else qdq.producer_behind_qdq)(value, *_RESHAPES, "Transpose")
    if first is None or (x := first.inputs[0]) is None or (op_of(first) == "Transpose" and not _keeps_order(first)):
        return False
    if not qdq.is_exact(first, value):
        rewriter.refuse(first, qdq.REQUANTIZES)
        return False
    if (target := _target(node, x, sizes)) is None:
        rewriter.refuse(node, f"not merged with {first.name!r}: its dynamic sizes can't be told from the earlier shape")
        return False
    rewriter.rewrote(node, f"merged with {first.op_type} {first.name!r}")
    rewriter.set_input(between[-1] if between else node, 0, x)
    for unary in between:
        unary.outputs[0].shape = x.shape
    node.op_type = "Reshape"
    node.attributes.clear()
    rewriter.set_constant(node, 1, target, "shape")
    if first.graph is None:
        rewriter.alias(node, first)
    return True


def _target(node: ir.Node, x: ir.Value, sizes: Sizes) -> np.ndarray | None:
    """The operand with which a Reshape of `x` gives the shape of `node`'s output."""
    own = constant(node.inputs[1]) if op_of(node) == "Reshape" else None
    if own is not None and 0 not in own:
        return own
    wanted = sizes.of(node.outputs[0])
    if node.outputs[0].shape is None or 0 in wanted or (own is None and op_of(node) == "Reshape"):
        return None
    if own is not None and not attribute(node, "allowzero", 0):
        wanted = [
            -1 if given == -1 and not isinstance(size, int) else size for given, size in zip(own, wanted, strict=True)
        ]
    return sizes.target(x, wanted)
