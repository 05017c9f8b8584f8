"""Keras layers as ONNX ops. A function here returns None for a case that it leaves to TensorFlow's tracing."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import activations, ops

from workbench.frontends.keras.steps import Operand, Slot, Step

_ARITHMETIC = {
    "Add": ops.add, "Sub": ops.subtract, "Mul": ops.multiply, "Div": ops.divide, "Max": ops.maximum, "Min": ops.minimum,
}  # fmt: skip
_ACTIVATIONS: dict[Any, tuple[str, dict[str, Any]]] = {
    activations.relu: ("Relu", {}),
    activations.sigmoid: ("Sigmoid", {}),
    activations.tanh: ("Tanh", {}),
    activations.softmax: ("Softmax", {"axis": -1}),
    activations.log_softmax: ("LogSoftmax", {"axis": -1}),
    activations.hard_silu: ("HardSwish", {}),
    activations.hard_sigmoid: ("HardSigmoid", {"alpha": 1 / 6, "beta": 0.5}),
    activations.leaky_relu: ("LeakyRelu", {"alpha": 0.2}),
    activations.gelu: ("Gelu", {}),
    activations.elu: ("Elu", {}),
    activations.softplus: ("Softplus", {}),
}


class Lowering:
    """Collects the steps of one call of `layer`, whose result is like `output`."""

    def __init__(self, path: str, layer: Any, output: Slot) -> None:
        self.path, self.layer, self.output = path, layer, output
        self.steps: list[Step] = []

    def add(
        self,
        op: str | None,
        run: Callable[..., Any],
        *inputs: Operand,
        shape: Sequence[int | None] | None = None,
        part: str = "",
        **fields: Any,
    ) -> Slot:
        """Append a step. `part` names one of several weighted steps."""
        output = replace(self.output) if shape is None else Slot(tuple(shape))
        self.steps.append(Step(op, f"{self.path}.{part}" if part else self.path, run, inputs, (output,), **fields))
        return output

    def arithmetic(self, op: str, left: Any, right: Any, shape: Sequence[int | None] | None = None) -> Slot:
        operands = (
            each if isinstance(each, Slot | keras.Variable) else np.asarray(each, "f4") for each in (left, right)
        )
        return self.add(op, _ARITHMETIC[op], *operands, shape=shape)

    def activation(self, x: Slot, function: Any) -> Slot:
        if function in (None, activations.linear):
            return x
        if function is activations.silu:
            return self.arithmetic("Mul", x, self.activation(x, activations.sigmoid))
        if function is activations.relu6:
            return self.add("Clip", function, x, constants=_floats(0, 6))
        op, attributes = _ACTIVATIONS.get(function, (None, {}))
        return self.add(op, function, x, attributes=attributes)

    def reshape(self, x: Slot, shape: Sequence[int | None]) -> Slot:
        """Axes that are None are leading ones, and keep their length."""
        kept = sum(dim is None for dim in shape[1:]) + 1
        tail = [dim or 0 for dim in shape[kept:]]
        return self.add(
            "Reshape",
            lambda x: ops.reshape(x, (*ops.shape(x)[:kept], *tail)),
            x,
            shape=shape,
            constants=(np.array([0] * kept + tail, np.int64),),
        )

    @property
    def channels_last(self) -> bool:
        return self.layer.data_format == "channels_last"

    def sizes(self, x: Slot) -> tuple[int | None, ...]:
        """The lengths of the spatial axes."""
        return x.shape[1:-1] if self.channels_last else x.shape[2:]


def lower(to: Lowering, args: tuple, kwargs: dict[str, Any]) -> Slot | None:
    """Fill `to.steps` and return the result, or return None."""
    layer = to.layer
    known = type(layer).__module__.startswith("keras.") and not getattr(layer, "lora_enabled", False)
    rule = (_LAYERS if isinstance(layer, keras.Layer) else _OPS).get(type(layer).__name__) if known else None
    if rule is None or to.output.dtype != "float32" or getattr(layer, "quantization_mode", None):
        return None
    given = inspect.signature(layer.call).bind(*args, **kwargs).arguments
    masks = keras.tree.flatten(given.pop("mask", None))
    given.pop("training", None)
    slots = [leaf for leaf in keras.tree.flatten(given) if isinstance(leaf, Slot)]
    if any(masks) and rule is not _batch_norm or any(s.dtype != "float32" for s in slots) and rule is not _embedding:
        return None
    result = rule(to, *given.values())
    if result is not None and to.steps:
        # A sum of three inputs is two steps. Neither takes the layer's name, so that it means both.
        chained = len(slots) > 2 and rule is not _attention
        mains = [index for index, step in enumerate(to.steps) if step.kernel or chained]
        for index in mains or [0 if rule in _MAIN_FIRST else -1]:
            to.steps[index] = replace(to.steps[index], layer=layer)
    return result


def _floats(*values: float) -> tuple[np.ndarray, ...]:
    return tuple(np.array(value, np.float32) for value in values)


def _padding(to: Lowering, x: Slot, spans: Sequence[int], strides: Sequence[int]) -> dict[str, Any]:
    """ONNX attributes for Keras's padding of windows that span `spans`."""
    if to.layer.padding != "same":
        begins = [span - 1 if to.layer.padding == "causal" else 0 for span in spans]
        return {"pads": begins + [0] * len(spans)}
    axes = list(zip(to.sizes(x), spans, strides, strict=True))
    if any(size is None and stride > 1 for size, _, stride in axes):
        return {"auto_pad": "SAME_UPPER"}
    totals = [max(span - ((size or 0) % stride or stride), 0) for size, span, stride in axes]
    return {"pads": [total // 2 for total in totals] + [total - total // 2 for total in totals]}


def _spans(layer: Any) -> list[int]:
    return [(size - 1) * rate + 1 for size, rate in zip(layer.kernel_size, layer.dilation_rate, strict=True)]


def _convolve(
    to: Lowering, op: str, run: Any, x: Slot, kernel: Any, bias: Any, view: Sequence[int], groups: int, **rest: Any
) -> Slot:
    rank, layer = len(view) - 2, to.layer
    attributes = {"kernel_shape": list(view[:rank]), "group": groups}
    if rest.get("part") != "pointwise":
        attributes |= {"strides": list(layer.strides), "dilations": list(layer.dilation_rate)}
        attributes |= rest.pop("padding", None) or _padding(to, x, _spans(layer), layer.strides)
    bias_shape = (-1,) if to.channels_last else (-1, *(1,) * rank)

    def biased(x: Any, kernel: Any, bias: Any) -> Any:
        return run(x, kernel) if bias is None else run(x, kernel) + ops.reshape(bias, bias_shape)

    layout = (tuple(view), (rank + 1, rank, *range(rank)))
    return to.add(op, biased, x, kernel, bias, attributes=attributes, spatial=to.channels_last, kernel=layout, **rest)


def _geometry(layer: Any) -> dict[str, Any]:
    return {name: getattr(layer, name) for name in ("strides", "padding", "data_format", "dilation_rate")}


def _conv(to: Lowering, x: Slot) -> Slot:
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


def _depthwise(to: Lowering, x: Slot) -> Slot:
    return to.activation(_each_channel(to, x, to.layer.kernel, to.layer.bias), to.layer.activation)


def _separable(to: Lowering, x: Slot) -> Slot:
    layer, shape = to.layer, list(to.output.shape)
    kernel = layer.pointwise_kernel
    shape[-1 if to.channels_last else 1] = kernel.shape[-2]
    y = _each_channel(to, x, layer.depthwise_kernel, None, part="depthwise", shape=shape)
    run = partial(ops.conv, data_format=layer.data_format)
    y = _convolve(to, "Conv", run, y, kernel, layer.bias, kernel.shape, 1, part="pointwise")
    return to.activation(y, layer.activation)


def _conv_transpose(to: Lowering, x: Slot) -> Slot | None:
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


def _dense(to: Lowering, x: Slot) -> Slot:
    return to.activation(_project(to, x, to.layer.kernel, to.layer.bias), to.layer.activation)


def _attention(to: Lowering, query: Slot, value: Slot, key: Slot | None = None, *options: Any) -> Slot | None:
    layer = to.layer
    plain = not any(options) and layer._output_shape is None and not getattr(layer, "_use_gate", False)
    if not plain or not isinstance(key, Slot | None) or {len(query.shape), len(value.shape)} != {3}:
        return None

    def permuted(x: Slot, order: list[int]) -> Slot:
        shape = [x.shape[axis] for axis in order]
        return to.add("Transpose", partial(ops.transpose, axes=order), x, shape=shape, attributes={"perm": order})

    def heads(x: Slot, dense: Any, order: list[int]) -> Slot:
        y = _project(to, x, dense.kernel, dense.bias, dense.name)
        return permuted(to.reshape(y, (*x.shape[:2], *dense.kernel.shape[1:])), order)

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


def _embedding(to: Lowering, indices: Slot) -> Slot:
    table = to.layer.embeddings

    def run(indices: Any, table: Any) -> Any:
        return ops.take(table, ops.cast(indices, "int32"), axis=0)

    return to.add("Gather", run, indices, table, kernel=(tuple(table.shape), (0, 1)))


def _batch_norm(to: Lowering, x: Slot) -> Slot | None:
    layer, rank = to.layer, len(x.shape)
    if layer.axis % rank not in (1, rank - 1):
        return None
    ones = np.ones(layer.moving_mean.shape, np.float32)
    return to.add(
        "BatchNormalization",
        lambda x, *_, training: ops.cast(layer(x, training=training), "float32"),
        x,
        layer.gamma if layer.scale else ones,
        layer.beta if layer.center else 0 * ones,
        layer.moving_mean,
        layer.moving_variance,
        attributes={"epsilon": float(layer.epsilon)},
        spatial=layer.axis % rank != 1,
        trains=True,
    )


def _layer_norm(to: Lowering, x: Slot) -> Slot | None:
    layer = to.layer
    if [axis % len(x.shape) for axis in keras.tree.flatten(layer.axis)] != [len(x.shape) - 1] or layer.rms_scaling:
        return None
    gamma = layer.gamma if layer.scale else np.ones(x.shape[-1] or 1, np.float32)
    attributes = {"axis": -1, "epsilon": float(layer.epsilon)}
    return to.add("LayerNormalization", lambda x, *_: layer(x), x, gamma, layer.beta, attributes=attributes)


def _pool(op: str, to: Lowering, x: Slot) -> Slot:
    window, strides = list(to.layer.pool_size), list(to.layer.strides)
    attributes = {"kernel_shape": window, "strides": strides, **_padding(to, x, window, strides)}
    return to.add(op, to.layer.call, x, attributes=attributes, spatial=to.channels_last)


def _global_pool(op: str, reduce: Any, to: Lowering, x: Slot) -> Slot:
    axes = range(1, len(x.shape) - 1) if to.channels_last else range(2, len(x.shape))
    shape = [1 if axis in axes else dim for axis, dim in enumerate(x.shape)]
    y = to.add(op, partial(reduce, axis=list(axes), keepdims=True), x, shape=shape, spatial=to.channels_last)
    return y if to.layer.keepdims else to.reshape(y, to.output.shape)


_global_average = partial(_global_pool, "GlobalAveragePool", ops.mean)
_global_max = partial(_global_pool, "GlobalMaxPool", ops.max)


def _zero_padding(to: Lowering, x: Slot) -> Slot:
    pads = np.pad(np.array(to.layer.padding, np.int64).reshape(-1, 2), ((2, 0), (0, 0))).T.ravel()
    return to.add("Pad", to.layer.call, x, constants=(pads,), spatial=to.channels_last)


def _upsampling(to: Lowering, x: Slot) -> Slot | None:
    attributes = {
        "nearest": {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
        "bilinear": {"mode": "linear", "coordinate_transformation_mode": "half_pixel"},
    }.get(to.layer.interpolation)
    constants = (None, np.array([1, 1, *to.layer.size], np.float32))
    fields = {"attributes": attributes, "constants": constants, "spatial": to.channels_last}
    return to.add("Resize", to.layer.call, x, **fields) if attributes else None


def _relu(to: Lowering, x: Slot) -> Slot | None:
    layer = to.layer
    if layer.threshold or (layer.negative_slope and layer.max_value is not None):
        return None
    if layer.max_value is not None:
        return to.add("Clip", layer.call, x, constants=_floats(0, layer.max_value))
    return _leaky_relu(to, x) if layer.negative_slope else to.activation(x, activations.relu)


def _leaky_relu(to: Lowering, x: Slot) -> Slot:
    return to.add("LeakyRelu", to.layer.call, x, attributes={"alpha": float(to.layer.negative_slope)})


def _softmax(to: Lowering, x: Slot) -> Slot | None:
    axis = to.layer.axis
    return to.add("Softmax", to.layer.call, x, attributes={"axis": axis}) if isinstance(axis, int) else None


def _merge(op: str, to: Lowering, inputs: Sequence[Slot]) -> Slot | None:
    if not all(isinstance(x, Slot) and len(x.shape) == len(to.output.shape) for x in inputs):
        return None  # Keras lines up unequal ranks in its own way
    result = inputs[0]
    for other in inputs[1:]:
        result = to.arithmetic(op, result, other)
    return result


def _concatenate(to: Lowering, inputs: Sequence[Slot]) -> Slot | None:
    if not all(isinstance(x, Slot) for x in inputs):
        return None
    axis = to.layer.axis % len(to.output.shape)
    return to.add("Concat", lambda *parts: ops.concatenate(parts, axis), *inputs, attributes={"axis": axis})


def _flatten(to: Lowering, x: Slot) -> Slot | None:
    return to.add("Flatten", to.layer.call, x) if to.channels_last and len(x.shape) > 1 else None


def _reshape(to: Lowering, x: Slot) -> Slot:
    return to.add("Reshape", to.layer.call, x, constants=(np.array([0, *to.layer.target_shape], np.int64),))


def _rescaling(to: Lowering, x: Slot) -> Slot | None:
    if keras.config.image_data_format() != "channels_last":
        return None
    y = to.arithmetic("Mul", x, to.layer.scale)
    return to.arithmetic("Add", y, to.layer.offset) if np.any(to.layer.offset) else y


def _normalization(to: Lowering, x: Slot) -> Slot | None:
    if to.layer.invert:
        return None
    mean, variance = (ops.convert_to_numpy(each) for each in (to.layer.mean, to.layer.variance))
    return to.arithmetic(
        "Mul", to.arithmetic("Add", x, -mean), 1 / np.maximum(np.sqrt(variance), keras.config.epsilon())
    )


def _only_in_training(to: Lowering, x: Slot) -> Slot:
    return to.add("Identity", to.layer, x, trains=True)


def _ranks(name: str, rule: Any) -> dict[str, Any]:
    return {name.format(rank): rule for rank in (1, 2, 3)}


_MAIN_FIRST = (_global_average, _global_max, _rescaling)
_LAYERS: dict[str, Callable[..., Slot | None]] = {
    **_ranks("Conv{}D", _conv),
    **_ranks("DepthwiseConv{}D", _depthwise),
    **_ranks("SeparableConv{}D", _separable),
    **_ranks("Conv{}DTranspose", _conv_transpose),
    **_ranks("MaxPooling{}D", partial(_pool, "MaxPool")),
    **_ranks("AveragePooling{}D", partial(_pool, "AveragePool")),
    **_ranks("GlobalAveragePooling{}D", _global_average),
    **_ranks("GlobalMaxPooling{}D", _global_max),
    **_ranks("ZeroPadding{}D", _zero_padding),
    **_ranks("SpatialDropout{}D", _only_in_training),
    **dict.fromkeys(
        ("Dropout", "GaussianDropout", "GaussianNoise", "RandomBrightness", "RandomContrast", "RandomFlip",
         "RandomRotation", "RandomTranslation", "RandomZoom"),
        _only_in_training,
    ),
    "Activation": lambda to, x: to.activation(x, to.layer.activation),
    "Add": partial(_merge, "Add"),
    "BatchNormalization": _batch_norm,
    "Concatenate": _concatenate,
    "Dense": _dense,
    "Embedding": _embedding,
    "Flatten": _flatten,
    "Identity": lambda to, x: x,
    "LayerNormalization": _layer_norm,
    "LeakyReLU": _leaky_relu,
    "Maximum": partial(_merge, "Max"),
    "Minimum": partial(_merge, "Min"),
    "MultiHeadAttention": _attention,
    "Multiply": partial(_merge, "Mul"),
    "Normalization": _normalization,
    "ReLU": _relu,
    "Rescaling": _rescaling,
    "Reshape": _reshape,
    "Softmax": _softmax,
    "Subtract": partial(_merge, "Sub"),
    "UpSampling2D": _upsampling,
}  # fmt: skip
_OPS: dict[str, Callable[..., Slot | None]] = {
    **{
        name: lambda to, left, right, op=op: to.arithmetic(op, left, right)
        for name, op in {
            "Add": "Add",
            "Subtract": "Sub",
            "Multiply": "Mul",
            "Divide": "Div",
            "TrueDivide": "Div",
        }.items()
    },
    **{
        name: lambda to, x, function=function: to.activation(x, activations.get(function))
        for name, function in {"Relu": "relu", "Relu6": "relu6", "Sigmoid": "sigmoid", "Silu": "silu"}.items()
    },
    "Concatenate": _concatenate,
}
"""The functions of `keras.ops` and the operators of symbolic tensors, by the class that Keras records for them."""
