"""Keras's weighted layers as ONNX ops. A function returns None for a case that it leaves to TensorFlow's tracing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from keras import ops

from workbench.frontends.keras.lowering import Lowering, window_padding
from workbench.frontends.keras.steps import Slot


def _spans(layer: Any) -> list[int]:
    return [(size - 1) * rate + 1 for size, rate in zip(layer.kernel_size, layer.dilation_rate, strict=True)]


def _convolve(
    to: Lowering, op: str, run: Any, x: Slot, kernel: Any, bias: Any, view: Sequence[int], groups: int, **rest: Any
) -> Slot:
    rank, layer = len(view) - 2, to.layer
    attributes = {"kernel_shape": list(view[:rank]), "group": groups}
    if rest.get("part") != "pointwise":
        attributes |= {"strides": list(layer.strides), "dilations": list(layer.dilation_rate)}
        attributes |= rest.pop("padding", None) or window_padding(to, x, _spans(layer), layer.strides)
    bias_shape = (-1,) if to.channels_last else (-1, *(1,) * rank)

    def biased(x: Any, kernel: Any, bias: Any) -> Any:
        return run(x, kernel) if bias is None else run(x, kernel) + ops.reshape(bias, bias_shape)

    layout = (tuple(view), (rank + 1, rank, *range(rank)))
    return to.add(op, biased, x, kernel, bias, attributes=attributes, spatial=to.channels_last, kernel=layout, **rest)


def _geometry(layer: Any) -> dict[str, Any]:
    return {name: getattr(layer, name) for name in ("strides", "padding", "data_format", "dilation_rate")}


def conv(to: Lowering, x: Slot) -> Slot:
    layer, geometry = to.layer, _geometry(to.layer)

    def run(x: Any, kernel: Any) -> Any:
        if layer.padding == "causal":
            return ops.conv(ops.pad(x, layer._compute_causal_padding()), kernel, **{**geometry, "padding": "valid"})
        return ops.conv(x, kernel, **geometry)

    y = _convolve(to, "Conv", run, x, layer.kernel, layer.bias, layer.kernel.shape, layer.groups)
    return to.activation(y, layer.activation)


def _each_channel(to: Lowering, x: Slot, kernel: Any, bias: Any, **rest: Any) -> Slot:
    *window, channels, multiplier = kernel.shape
    run = partial(ops.depthwise_conv, **_geometry(to.layer))
    return _convolve(to, "Conv", run, x, kernel, bias, (*window, 1, channels * multiplier), channels, **rest)


def depthwise(to: Lowering, x: Slot) -> Slot:
    return to.activation(_each_channel(to, x, to.layer.kernel, to.layer.bias), to.layer.activation)


def separable(to: Lowering, x: Slot) -> Slot:
    layer, shape = to.layer, list(to.output.shape)
    kernel = layer.pointwise_kernel
    shape[-1 if to.channels_last else 1] = kernel.shape[-2]
    y = _each_channel(to, x, layer.depthwise_kernel, None, part="depthwise", shape=shape)
    run = partial(ops.conv, data_format=layer.data_format)
    y = _convolve(to, "Conv", run, y, kernel, layer.bias, kernel.shape, 1, part="pointwise")
    return to.activation(y, layer.activation)


def conv_transpose(to: Lowering, x: Slot) -> Slot | None:
    layer = to.layer
    if layer.output_padding is not None:
        return None
    overlaps = [span - stride for span, stride in zip(_spans(layer), layer.strides, strict=True)]
    totals = [max(overlap, 0) if layer.padding == "same" else 0 for overlap in overlaps]
    padding = {
        "pads": [total // 2 for total in totals] + [total - total // 2 for total in totals],
        "output_padding": [max(-overlap, 0) for overlap in overlaps],
    }
    run = partial(ops.conv_transpose, **_geometry(layer))
    y = _convolve(to, "ConvTranspose", run, x, layer.kernel, layer.bias, layer.kernel.shape, 1, padding=padding)
    return to.activation(y, layer.activation)


def _project(to: Lowering, x: Slot, kernel: Any, bias: Any, part: str = "") -> Slot:
    """A dense layer on the last axis. The kernel's leading axes are its inputs, however many they are."""
    features = x.shape[-1] or 1
    view = (features, math.prod(kernel.shape) // features)

    def run(x: Any, kernel: Any, bias: Any) -> Any:
        y = ops.matmul(x, ops.reshape(kernel, view))
        return y if bias is None else y + ops.reshape(bias, (-1,))

    return to.add("MatMul", run, x, kernel, bias, shape=(*x.shape[:-1], view[1]), kernel=(view, (0, 1)), part=part)


def dense(to: Lowering, x: Slot) -> Slot:
    return to.activation(_project(to, x, to.layer.kernel, to.layer.bias), to.layer.activation)


def attention(to: Lowering, query: Slot, value: Slot, key: Slot | None = None, *options: Any) -> Slot | None:
    layer = to.layer
    plain = not any(options) and layer._output_shape is None and not (layer._use_gate or layer._sliding_window)
    if not plain or not isinstance(key, Slot | None) or {len(query.shape), len(value.shape)} != {3}:
        return None

    def permuted(x: Slot, order: list[int]) -> Slot:
        shape = [x.shape[axis] for axis in order]
        return to.add("Transpose", partial(ops.transpose, axes=order), x, shape=shape, attributes={"perm": order})

    def heads(x: Slot, part: Any, order: list[int]) -> Slot:
        y = _project(to, x, part.kernel, part.bias, part.name)
        return permuted(to.reshape(y, (*x.shape[:2], *part.kernel.shape[1:])), order)

    queries, keys = heads(query, layer.query_dense, [0, 2, 1, 3]), heads(key or value, layer.key_dense, [0, 2, 3, 1])
    values = heads(value, layer.value_dense, [0, 2, 1, 3])
    shape = (*queries.shape[:3], keys.shape[3])
    y = to.add("MatMul", ops.matmul, queries, keys, shape=shape)
    y = to.arithmetic("Mul", y, 1 / math.sqrt(layer.key_dim), shape)
    y = to.add("Softmax", ops.softmax, y, shape=shape, attributes={"axis": -1})
    y = to.add("Identity", layer._dropout_layer, y, shape=shape, trains=True)
    y = permuted(to.add("MatMul", ops.matmul, y, values, shape=(*shape[:3], layer.value_dim)), [0, 2, 1, 3])
    y = to.reshape(y, (*query.shape[:2], layer.num_heads * layer.value_dim))
    return _project(to, y, layer.output_dense.kernel, layer.output_dense.bias, layer.output_dense.name)


def embedding(to: Lowering, indices: Slot) -> Slot:
    table = to.layer.embeddings

    def run(indices: Any, table: Any) -> Any:
        return ops.take(table, ops.cast(indices, "int32"), axis=0)

    return to.add("Gather", run, indices, table, kernel=(tuple(table.shape), (0, 1)))
