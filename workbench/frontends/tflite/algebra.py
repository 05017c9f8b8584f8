"""Matrix products, and ops that reduce or normalise along axes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from workbench.frontends.tflite.builder import Builder, Converter, Held, Unsupported, known, position, static
from workbench.frontends.tflite.flatbuffer import Operator, Tensor
from workbench.frontends.tflite.movement import reshaped
from workbench.frontends.tflite.windows import read_bias


def _fully_connected(b: Builder, op: Operator) -> Held:
    source, weights, *rest = op.inputs
    if op.option("weightsFormat") or weights.rank != 2:
        raise Unsupported("its weights are shuffled, or not a matrix")
    if op.option("keepNumDims") and source.rank != 2:
        product = b.emit("MatMul", b.read(source), b.read_permuted(weights, (1, 0)))
        return Held(b.emit("Add", product, *read_bias(b, source, weights, rest)) if rest else product)
    depth = static(weights.dims[1:])[0]
    if source.rank != 2 or source.dims[1] != depth:
        rows = replace(source, dims=(None, depth), data=None, readers=[op])
        b.held[rows] = Held(b.quantized(reshaped(b, source, rows).value, source.grid))
        source = rows
    if source in b.feature_orders and weights.data is not None:
        weights = replace(weights, data=weights.data[:, b.feature_orders[source]])
    return Held(b.emit("Gemm", b.read(source), b.read(weights), *read_bias(b, source, weights, rest), transB=1))


def _batch_matmul(b: Builder, op: Operator) -> Held:
    def operand(tensor: Tensor, adjoint: bool) -> ir.Value:
        *batch, rows, columns = range(tensor.rank)
        return b.read_permuted(tensor, [*batch, columns, rows] if adjoint else [*batch, rows, columns])

    return Held(b.emit("MatMul", operand(op.inputs[0], op.option("adjX")), operand(op.inputs[1], op.option("adjY"))))


def _reduced(b: Builder, op: Operator, keep: bool) -> tuple[ir.Value, list[int], bool]:
    """The input, the positions to reduce, and whether the result is channels first."""
    source = op.inputs[0]
    axes = {axis % source.rank for axis in np.ravel(known(op.inputs[1], "axis")).tolist()}
    first = b.is_first(source) and (keep or 0 not in axes)
    positions = sorted(position(axis, source.rank, first) for axis in axes)
    return b.read(source, first), positions, first and (keep or source.rank - 1 not in axes)


def _reduce(op_type: str, b: Builder, op: Operator) -> Held:
    keep = int(op.option("keepDims"))
    x, axes, first = _reduced(b, op, bool(keep))
    return Held(b.emit(op_type, x, b.constant(axes), keepdims=keep) if axes else x, first)


def _arg(op_type: str, b: Builder, op: Operator) -> Held:
    x, (axis,), first = _reduced(b, op, False)
    return Held(b.cast(b.emit(op_type, x, axis=axis, keepdims=0), op.outputs[0]), first)


def _over_channels(op_type: str, b: Builder, op: Operator) -> Held:
    source = op.inputs[0]
    first = b.is_first(source)
    x = b.read(source, first)
    if op.option("beta", 1) != 1:
        x = b.emit("Mul", x, b.constant(op.option("beta"), np.float32))
    return Held(b.emit(op_type, x, axis=1 if first else -1), first)


def _cumsum(b: Builder, op: Operator) -> Held:
    flags = {name: int(op.option(name)) for name in ("exclusive", "reverse")}
    return Held(b.emit("CumSum", *map(b.read, op.inputs), **flags))


def _top_k(b: Builder, op: Operator) -> list[Held]:
    count = b.emit("Reshape", b.indices(op.inputs[1]), b.constant([1]))
    values, indices = b.emit_many("TopK", 2, b.read(op.inputs[0]), count)
    return [Held(values), Held(b.cast(indices, op.outputs[1]))]


CONVERTERS: dict[str, Converter] = {
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
    "MEAN": partial(_reduce, "ReduceMean"),
    "SUM": partial(_reduce, "ReduceSum"),
    "REDUCE_MAX": partial(_reduce, "ReduceMax"),
    "REDUCE_MIN": partial(_reduce, "ReduceMin"),
    "REDUCE_PROD": partial(_reduce, "ReduceProd"),
    "REDUCE_ANY": partial(_reduce, "ReduceMax"),
    "REDUCE_ALL": partial(_reduce, "ReduceMin"),
    "ARG_MAX": partial(_arg, "ArgMax"),
    "ARG_MIN": partial(_arg, "ArgMin"),
    "SOFTMAX": partial(_over_channels, "Softmax"),
    "LOG_SOFTMAX": partial(_over_channels, "LogSoftmax"),
    "L2_NORMALIZATION": partial(_over_channels, "LpNormalization"),
    "CUMSUM": _cumsum,
    "TOPK_V2": _top_k,
}
