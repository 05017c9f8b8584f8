"""Which Keras layers are written as which ONNX ops. A function returns None for a case that it leaves to tracing."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import activations, ops

from workbench.frontends.keras import weighted
from workbench.frontends.keras.lowering import Lowering, floats, window_padding
from workbench.frontends.keras.steps import Slot


def lower(to: Lowering, args: tuple, kwargs: dict[str, Any]) -> Slot | None:
    """Fill `to.steps` and return the result, or return None."""
    layer = to.layer
    known = type(layer).__module__.startswith("keras.") and not getattr(layer, "lora_enabled", False)
    rule = (_LAYERS if isinstance(layer, keras.Layer) else _OPS).get(type(layer).__name__) if known else None
    if rule is None or to.output.dtype != "float32" or getattr(layer, "quantization_mode", None):
        return None
    bound = inspect.signature(layer.call).bind(*args, **kwargs)
    bound.apply_defaults()
    given = {name: value for name, value in bound.arguments.items() if name not in ("mask", "training")}
    slots = [leaf for leaf in keras.tree.flatten(given) if isinstance(leaf, Slot)]
    if any(keras.tree.flatten(bound.arguments.get("mask"))) and rule is not _batch_norm:
        return None
    if any(slot.dtype != "float32" for slot in slots) and rule is not weighted.embedding:
        return None
    result = rule(to, *given.values())
    if result is not None and to.steps:
        # A sum of three inputs is two steps. Neither takes the layer's name, so that it means both.
        chained = len(slots) > 2 and rule is not weighted.attention
        mains = [index for index, step in enumerate(to.steps) if step.kernel or chained]
        for index in mains or [0 if rule in _MAIN_FIRST else -1]:
            to.steps[index] = replace(to.steps[index], layer=layer)
    return result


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
    attributes = {"kernel_shape": window, "strides": strides, **window_padding(to, x, window, strides)}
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
    fields: dict[str, Any] = {"attributes": attributes, "constants": constants, "spatial": to.channels_last}
    return to.add("Resize", to.layer.call, x, **fields) if attributes else None


def _relu(to: Lowering, x: Slot) -> Slot | None:
    layer = to.layer
    if layer.threshold or (layer.negative_slope and layer.max_value is not None):
        return None
    if layer.max_value is not None:
        return to.add("Clip", layer.call, x, constants=floats(0, layer.max_value))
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
    **_ranks("Conv{}D", weighted.conv),
    **_ranks("DepthwiseConv{}D", weighted.depthwise),
    **_ranks("SeparableConv{}D", weighted.separable),
    **_ranks("Conv{}DTranspose", weighted.conv_transpose),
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
    "Dense": weighted.dense,
    "Embedding": weighted.embedding,
    "Flatten": _flatten,
    "Identity": lambda to, x: x,
    "LayerNormalization": _layer_norm,
    "LeakyReLU": _leaky_relu,
    "Maximum": partial(_merge, "Max"),
    "Minimum": partial(_merge, "Min"),
    "MultiHeadAttention": weighted.attention,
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
