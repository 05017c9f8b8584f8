"""Following sizes through shape arithmetic, where only some of them are static."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import onnx_ir as ir

from workbench.graph.nodes import attribute, constant, dims, input_of, is_constant, op_of

_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)
_LONGEST = 64


class Sizes:
    """What is known of small integer tensors. Each entry is an int, or a token that stands for one dynamic size."""

    def __init__(self, graph: ir.Graph) -> None:
        self._known: dict[ir.Value | None, np.ndarray] = {}
        shapes = [[str(dim) for dim in value.shape or ()] for value in graph.inputs]
        # A name that one input uses twice, such as "?", says "any size" and not "the same size".
        self._vague = {name for shape in shapes for name in shape if shape.count(name) > 1}

    def of(self, value: ir.Value) -> list[Hashable]:
        """The value's shape, with equal tokens for dynamic sizes that are known to be equal."""
        entries: list[Hashable] = []
        for axis, (size, dim) in enumerate(zip(dims(value) or (), value.shape or (), strict=True)):
            named = isinstance(dim, ir.SymbolicDim) and dim.value and dim.value not in self._vague
            entries.append(size if size is not None else str(dim) if named else f"{id(value)}[{axis}]")
        return entries

    def follow(self, node: ir.Node) -> np.ndarray | None:
        """Note what the node computes. Returns its result if that is wholly static."""
        op, output, source = op_of(node), node.outputs[0], input_of(node, 0)
        if op == "Shape" and source is not None and source.shape is not None:
            entries = np.array(self.of(source)[attribute(node, "start", 0) : attribute(node, "end")], object)
        elif op in _MOVES and output.dtype in _INDEX_TYPES and any(value in self._known for value in node.inputs):
            operands = [self._entries(value) for value in node.inputs if value is not None]
            if any(operand is None for operand in operands):
                return None
            try:
                entries = np.asarray(_MOVES[op](node, *operands), object)
            except (IndexError, TypeError, ValueError):  # an index is itself dynamic
                return None
        else:
            return None
        self._known[output] = entries
        if all(isinstance(entry, int) for entry in entries.flat):
            return entries.astype((output.dtype or ir.DataType.INT64).numpy())
        return None

    def reshape_target(self, node: ir.Node) -> np.ndarray | None:
        """A constant equal to a Reshape's computed shape, with 0 for "as the input" and -1 for the rest."""
        x, entries = node.inputs[0], self._known.get(node.inputs[1])
        if x is None or entries is None or (attribute(node, "allowzero", 0) and 0 in entries.tolist()):
            return None
        return self.target(x, entries.tolist())

    def target(self, x: ir.Value, wanted: Sequence[Hashable]) -> np.ndarray | None:
        """The constant operand with which a Reshape of `x` gives these sizes, if there is one."""
        have = dict(enumerate(self.of(x)))
        target = [0 if isinstance(size, str) and have.get(axis) == size else size for axis, size in enumerate(wanted)]
        unknown = [size for size in target if isinstance(size, str)]
        # -1 can't be resolved beside a size that may be zero.
        if len(unknown) > 1 or (unknown and (-1 in target or 0 in target)):
            return None
        return np.array([-1 if isinstance(size, str) else size for size in target], np.int64)

    def _entries(self, value: ir.Value) -> np.ndarray | None:
        if not is_constant(value):
            return self._known.get(value)
        array = constant(value) if value.dtype in _INDEX_TYPES else None
        return array.astype(object) if array is not None and array.size <= _LONGEST else None


def _slice(node: ir.Node, data: np.ndarray, starts: np.ndarray, ends: np.ndarray, *rest: np.ndarray) -> np.ndarray:
    if data.ndim != 1:
        raise ValueError("not a list of sizes")
    return data[starts.item() : ends.item() : rest[-1].item() if input_of(node, 4) is not None else 1]


_MOVES: dict[str, Callable[..., object]] = {
    "Cast": lambda _, data: data,
    "Identity": lambda _, data: data,
    "Concat": lambda node, *parts: np.concatenate(parts, attribute(node, "axis")),
    "Gather": lambda node, data, at: np.take(data, _integers(at), attribute(node, "axis", 0)),
    "Reshape": lambda _, data, shape: data.reshape(_integers(shape)),
    "Slice": _slice,
    "Squeeze": lambda _, data, axes=None: np.squeeze(data, None if axes is None else tuple(_integers(axes).flat)),
    "Unsqueeze": lambda _, data, axes: np.expand_dims(data, tuple(_integers(axes).flat)),
}
"""Ops that only move entries about."""


def _integers(entries: np.ndarray) -> np.ndarray:
    if not all(isinstance(entry, int) for entry in entries.flat):
        raise TypeError("a dynamic size")
    return entries.astype(np.int64)
