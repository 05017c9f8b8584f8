"""Ops that pick parts of a tensor."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.frontends.tflite.builder import Builder, Converter, Held, Unsupported, known, position
from workbench.frontends.tflite.flatbuffer import Operator, Tensor

_END = int(np.iinfo(np.int64).max)


def _sliced(b: Builder, source: Tensor, first: bool, spans: dict[int, slice]) -> ir.Value:
    """Python's slicing on the file's axes."""
    rows = []
    for axis, span in spans.items():
        step = span.step or 1
        start, stop = (0, _END) if step > 0 else (-1, -_END)
        row = (start if span.start is None else span.start, stop if span.stop is None else span.stop)
        if step != 1 or row not in ((0, _END), (0, source.dims[axis])):
            rows.append((*row, position(axis, source.rank, first), step))
    x = b.read(source, first)
    return b.emit("Slice", x, *map(b.constant, zip(*rows, strict=True))) if rows else x


def _slice(b: Builder, op: Operator) -> Held:
    source, begin, size = op.inputs
    if begin.data is None or size.data is None:
        starts, sizes = b.indices(begin), b.indices(size)
        stops = b.emit("Where", b.emit("Less", sizes, b.constant(0)), b.constant(_END), b.emit("Add", starts, sizes))
        return Held(b.emit("Slice", b.read(source), starts, stops))
    bounds = enumerate(zip(begin.data.tolist(), size.data.tolist(), strict=True))
    spans = {axis: slice(start, None if count < 0 else start + count) for axis, (start, count) in bounds}
    return Held(_sliced(b, source, b.is_first(source), spans), b.is_first(source))


def _mask(op: Operator, name: str, index: Any) -> Any:
    return op.option(f"{name}Mask") >> index & 1


def _strided_slice(b: Builder, op: Operator) -> Held:
    source, begin, end, strides = op.inputs
    steps = known(strides, "stride")
    if op.option("offset"):
        raise Unsupported("its end is an offset from its start")
    if begin.data is None or end.data is None:
        return _run_time_strided_slice(b, op, steps)
    spans: dict[int, slice] = {}
    dropped: list[int] = []
    added: list[int] = []
    axis = 0
    for i, (start, stop, step) in enumerate(zip(begin.data.tolist(), end.data.tolist(), steps, strict=True)):
        if _mask(op, "ellipsis", i):
            axis = source.rank - sum(not _mask(op, "newAxis", later) for later in range(i + 1, len(steps)))
        elif _mask(op, "newAxis", i):
            added.append(axis - len(dropped) + len(added))
        else:
            spans[axis] = slice(None if _mask(op, "begin", i) else start, None if _mask(op, "end", i) else stop, step)
            if _mask(op, "shrinkAxis", i):
                start = spans[axis].start or 0
                spans[axis] = slice(start, start + 1 or None)
                dropped.append(axis)
            axis += 1
    first = b.is_first(source) and not dropped and not added
    x = _sliced(b, source, first, spans)
    for op_type, axes in (("Squeeze", dropped), ("Unsqueeze", added)):
        if axes:
            x = b.emit(op_type, b.quantized(x, source.grid), b.constant(axes))
    return Held(x, first)


def _run_time_strided_slice(b: Builder, op: Operator, steps: list[int]) -> Held:
    source, begin, end, _ = op.inputs
    if op.option("ellipsisMask") or op.option("newAxisMask") or min(steps) < 0:
        raise Unsupported("it has run-time bounds together with an ellipsis, a new axis or a negative stride")
    axes = np.arange(len(steps))

    def masked(name: str, replacement: ir.Value, bounds: ir.Value) -> ir.Value:
        return b.emit("Where", b.constant(_mask(op, name, axes), bool), replacement, bounds)

    starts = masked("begin", b.constant(0), b.indices(begin))
    stops = masked("shrinkAxis", b.constant(_END), masked("end", b.constant(_END), b.indices(end)))
    x = b.emit("Slice", b.read(source), starts, stops, b.constant(axes), b.constant(steps))
    for axis in np.flatnonzero(_mask(op, "shrinkAxis", axes))[::-1]:
        x = b.emit("Gather", x, b.constant(0), axis=int(axis))
    return Held(x)


def _reverse(b: Builder, op: Operator) -> Held:
    source = op.inputs[0]
    spans = dict.fromkeys(known(op.inputs[1], "axis"), slice(None, None, -1))
    return Held(_sliced(b, source, b.is_first(source), spans), b.is_first(source))


def _split(b: Builder, op: Operator) -> list[Held]:
    source, axis_tensor = reversed(op.inputs) if op.kind == "SPLIT" else op.inputs[::2]
    first, count = b.is_first(source), len(op.outputs)
    axis = int(np.ravel(known(axis_tensor, "axis"))[0])
    x, at = b.read(source, first), position(axis, source.rank, first)
    sizes = [output.dims[axis] for output in op.outputs]
    if None not in sizes:
        parts = b.emit_many("Split", count, x, b.constant(sizes), axis=at)
    elif op.kind == "SPLIT":
        parts = b.emit_many("Split", count, x, axis=at, num_outputs=count)
    else:
        raise Unsupported("it splits a dynamic axis unevenly")
    return [Held(part, first) for part in parts]


def _unpack(b: Builder, op: Operator) -> list[Held]:
    source, axis, count = op.inputs[0], op.option("axis"), len(op.outputs)
    parts = b.emit_many("Split", count, b.read(source), b.constant([1] * count), axis=axis)
    return [Held(b.emit("Squeeze", b.quantized(part, source.grid), b.constant([axis]))) for part in parts]


def _gather(b: Builder, op: Operator) -> Held:
    source, indices = op.inputs
    axis, batch_dims = op.option("axis") % source.rank, op.option("batchDims")
    if batch_dims:
        if batch_dims % indices.rank != axis:
            raise Unsupported("it has batch dimensions that end before its axis")
        picks = b.emit("Unsqueeze", b.indices(indices), b.constant([-1]))
        return Held(b.emit("GatherND", b.read(source), picks, batch_dims=axis))
    first = b.is_first(source) and indices.rank == 1
    picks = b.read(indices) if indices.dtype.itemsize >= 4 else b.indices(indices)
    return Held(b.emit("Gather", b.read(source, first), picks, axis=position(axis, source.rank, first)), first)


CONVERTERS: dict[str, Converter] = {
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "REVERSE_V2": _reverse,
    "SPLIT": _split,
    "SPLIT_V": _split,
    "UNPACK": _unpack,
    "GATHER": _gather,
    "GATHER_ND": lambda b, op: Held(b.emit("GatherND", b.read(op.inputs[0]), b.indices(op.inputs[1]))),
    "EMBEDDING_LOOKUP": lambda b, op: Held(b.emit("Gather", b.read(op.inputs[1]), b.read(op.inputs[0]))),
}
