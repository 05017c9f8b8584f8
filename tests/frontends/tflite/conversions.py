"""Files made by TensorFlow's converter, for the reader to be tested on: `python -m ...conversions FOLDER`.

Each function with many outputs tries many ops for the price of one conversion. Most ops come twice, on the input and
behind a convolution, so that they meet both layouts.
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(0)


def noise(*shape):
    return rng.normal(size=shape).astype(np.float32)


def both_layouts(ops):
    def function(x):
        mixed = tf.nn.conv2d(x, noise(1, 1, 4, 4), 1, "VALID")
        return tf.nest.flatten([ops(x), ops(mixed)])

    return function


def windows(x):
    resize = tf.compat.v1.image
    batch = tf.shape(x)[0]
    corners = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
    return [
        [tf.nn.conv2d(x, noise(3, 2, 4, 5), s, p) for s in (1, (2, 3)) for p in ("SAME", "VALID")],
        tf.nn.conv2d(x, noise(3, 2, 4, 5), 1, "SAME", dilations=(2, 3)),
        tf.nn.conv2d(x, noise(3, 3, 2, 6), 1, "SAME"),
        tf.nn.relu6(tf.nn.depthwise_conv2d(x, noise(3, 3, 4, 2), (1, 2, 2, 1), "SAME") + noise(8)),
        tf.nn.conv2d_transpose(x, noise(3, 4, 5, 4), [batch, 12, 16, 5], 2, "SAME") + noise(5),
        tf.nn.conv2d_transpose(x, noise(3, 3, 5, 4), [batch, 11, 22, 5], (2, 3), "SAME"),
        tf.nn.conv2d_transpose(x, noise(3, 1, 5, 4), [batch, 14, 16, 5], 2, "VALID"),
        tf.nn.conv2d_transpose(x, noise(1, 2, 5, 4), [batch, 18, 24, 5], 3, "SAME"),
        [pool(x, (3, 2), (2, 1), p) for pool in (tf.nn.max_pool2d, tf.nn.avg_pool2d) for p in ("SAME", "VALID")],
        [f(x, size, **mode) for f in (resize.resize_bilinear, resize.resize_nearest_neighbor)
         for size in ((12, 24), (5, 11), (3, 4)) for mode in corners],
        tf.nn.depth_to_space(x, 2),
        tf.nn.space_to_depth(x, 2),
        tf.nn.local_response_normalization(x, 1, 2.0, 0.5, 0.75),
        tf.nn.conv3d(x[:, None], noise(1, 3, 2, 4, 3), (1, 1, 2, 1, 1), "SAME"),
        tf.nn.conv3d_transpose(x[:, None], noise(2, 3, 2, 3, 4), [batch, 2, 12, 8, 3], (2, 2, 1), "SAME"),
        tf.nn.conv1d(x[:, 0], noise(3, 4, 2), 1, "SAME", dilations=2),
    ]  # fmt: skip


def arithmetic(x):
    y, whole = tf.reverse(x, [2]), tf.cast(x * 5, tf.int32)
    unary = [tf.sigmoid, tf.tanh, tf.nn.relu, tf.nn.relu6, tf.nn.elu, tf.nn.leaky_relu, tf.nn.softmax]
    unary += [tf.nn.log_softmax, tf.exp, tf.abs, tf.negative, tf.square, tf.sin, tf.cos, tf.floor, tf.math.ceil]
    unary += [tf.round, tf.sign, tf.zeros_like]
    binary = [tf.add, tf.subtract, tf.multiply, tf.maximum, tf.minimum, tf.math.squared_difference, tf.less]
    binary += [tf.less_equal, tf.greater, tf.greater_equal, tf.equal, tf.not_equal]
    reductions = [tf.reduce_mean, tf.reduce_sum, tf.reduce_max, tf.reduce_min, tf.reduce_prod]
    return [
        [f(x) for f in unary],
        [f(x * x + 1) for f in (tf.sqrt, tf.math.rsqrt, tf.math.log, lambda v: v**1.5, lambda v: x / v)],
        [f(x, other) for f in binary for other in (y, noise(8, 1))],
        x * tf.nn.relu6(x + 3) * (1 / 6),
        tf.nn.gelu(x, approximate=True),
        [tf.clip_by_value(x, -1, 1), tf.clip_by_value(x, 0, 1)],
        tf.nn.relu(x) + -noise(4) * tf.nn.relu(-x),
        x - tf.reduce_mean(x, (0, 1, 2)),
        [whole // 3, whole % -3, x // 0.7, x % 0.7, tf.add_n([x, y, x * y])],
        [tf.where((x > 0) & ~(y > 1) | (x < -1), x, y), tf.reduce_any(x > 1, 1), tf.reduce_all(x > -1, -1)],
        [f(x, axis, keep) for f in reductions for axis, keep in (((1, 2), False), (-1, True))],
        [tf.reduce_mean(x, axis) for axis in (0, 1, 3, (2, 3), None)],
        [f(x, axis) for f in (tf.argmax, tf.argmin) for axis in (1, 3)],
        [tf.nn.l2_normalize(x, -1), tf.cumsum(x, 1, exclusive=True, reverse=True), *tf.math.top_k(x, 2)],
        [tf.matmul(x, y, transpose_b=True), tf.matmul(x, y, transpose_a=True), tf.tensordot(x, noise(4, 3), 1)],
        tf.nn.relu(tf.reshape(x, (-1, 192)) @ noise(192, 3) + noise(3)),
    ]


def movement(x):
    pads = [[0, 0], [2, 1], [0, 3], [1, 0]]
    picks = tf.argmax(x[:, 0], -1)
    return [
        [tf.reshape(x, shape) for shape in ((-1, 192), (-1, 48, 4), (-1, 6, 8, 2, 2), (-1, 4), (-1, 8, 6, 4))],
        [tf.transpose(x, perm) for perm in ((0, 3, 1, 2), (0, 2, 1, 3), (3, 2, 1, 0))],
        [tf.concat([x, x * 2], axis) for axis in (1, -1)],
        [
            tf.pad(x, pads),
            tf.pad(x, pads, constant_values=-2),
            tf.pad(x, pads, "REFLECT"),
            tf.pad(x, pads, "SYMMETRIC"),
        ],
        [x[:, 1:4], x[..., ::2], x[:, -1], x[:, None, 2, ::-2], x[..., 1, None], x[:, 4:0:-1, :-2, 1:]],
        tf.slice(x, (0, 1, 2, 1), (-1, 2, -1, 2)),
        [tf.split(x, 2, -1), tf.split(x, (1, -1, 2), 2), tf.unstack(x, axis=3), tf.stack([x, -x], 2)],
        [tf.gather(x, (3, 0), axis=3), tf.gather(x, ((1, 2), (0, 5)), axis=1), tf.gather(noise(4, 3), picks)],
        [tf.gather(x, picks, batch_dims=1), tf.gather_nd(x, ((0, 1), (0, 5))), tf.one_hot(picks, 3, axis=1)],
        [tf.tile(x, (1, 2, 1, 3)), tf.reverse(x, (2, 3)), tf.broadcast_to(x[:, :1], tf.shape(x))],
        [tf.shape(x), tf.fill(tf.shape(x), 2.0), tf.range(tf.shape(x)[0]), tf.constant(noise(9, 2))[: tf.shape(x)[0]]],
        tf.space_to_batch(x, (2, 3), ((1, 1), (0, 1))),
        tf.batch_to_space(tf.concat([x, -x], 0), (1, 2), ((1, 0), (2, 1))),
    ]


def any_size(x):
    x = tf.nn.conv2d(tf.nn.conv2d(x, noise(3, 3, 4, 4), 2, "SAME"), noise(2, 2, 4, 3), 1, "SAME")
    size = tf.shape(x)
    doubled = tf.stack([size[0], size[1] * 2, size[2] * 2, 2])
    return [
        tf.nn.max_pool2d(x, 3, 2, "SAME"),
        tf.image.resize(x, size[1:3] * 2),
        tf.reshape(x, (size[0], -1, 3)),
        tf.nn.conv2d_transpose(x, noise(3, 3, 2, 3), doubled, 2, "SAME"),
        tf.reduce_mean(x, (1, 2)) @ noise(3, 2),
    ]


def unreadable(x):
    return [tf.unique(tf.reshape(x, [-1]))[0], tf.math.atan2(x, x + 1), tf.math.real(tf.signal.rfft2d(x))]


def mobile_network():
    image = keras.Input((12, 12, 3), name="image")
    x = layers.Conv2D(16, 3, 2, use_bias=False, name="stem")(layers.ZeroPadding2D(((0, 1), (0, 1)), name="pad")(image))
    skip = layers.ReLU(6, name="stem_relu")(layers.BatchNormalization(name="stem_bn")(x))
    x = layers.DepthwiseConv2D(3, padding="same", activation="swish", name="depthwise_1")(skip)
    gate = layers.Dense(16, activation="sigmoid", name="excite")(layers.GlobalAveragePooling2D(name="squeeze")(x))
    x = layers.Multiply(name="scale")([x, layers.Reshape((1, 1, 16), name="gate")(gate)])
    x = layers.Add(name="residual")([skip, layers.Conv2D(16, 1, name="project")(x)])
    x = layers.Concatenate(name="join")([layers.MaxPool2D(name="max")(x), layers.AvgPool2D(2, name="average")(x)])
    return keras.Model(image, layers.Dense(10, name="classes")(layers.Flatten(name="flatten")(x)), name="net")


def sequence_network():
    signal = keras.Input((16, 4), name="signal")
    x = layers.Conv1D(8, 3, padding="causal", activation="relu", name="first")(signal)
    x = layers.Conv1D(8, 3, name="second")(layers.MaxPool1D(name="pool")(x))
    return keras.Model(signal, layers.Dense(3, name="head")(layers.GlobalAveragePooling1D(name="mean")(x)))


def attention_network():
    tokens = keras.Input((6,), dtype="int32", name="tokens")
    x = layers.Embedding(10, 8, name="embed")(tokens)
    x = layers.LayerNormalization(name="norm")(x + layers.MultiHeadAttention(2, 4, name="attention")(x, x))
    return keras.Model(tokens, layers.Dense(3, activation="swish", name="head")(x))


def from_function(function, shape):
    traced = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(shape, name="x"))
    return tf.lite.TFLiteConverter.from_concrete_functions([traced]).convert()


def from_keras(model, **settings):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    for name, value in settings.items():
        setattr(converter, name, value)
    return converter.convert()


def randomised(model, kept=1.0):
    for weight in model.weights:
        values = np.abs(noise(*weight.shape)) + 0.5 if "variance" in weight.name else noise(*weight.shape) * 0.3
        weight.assign(values * (rng.random(weight.shape) < kept if weight.ndim > 1 else 1))
    return model


def conversions():
    for ops in (windows, arithmetic, movement):
        yield ops.__name__, from_function(both_layouts(ops), (None, 6, 8, 4))
    yield "any_size", from_function(any_size, (None, None, None, 4))
    yield "unreadable", from_function(unreadable, (1, 4, 4))
    yield "sequence", from_keras(randomised(sequence_network()))
    yield "attention", from_keras(randomised(attention_network()))
    yield (
        "sparse",
        from_keras(randomised(mobile_network(), 0.05), optimizations=[tf.lite.Optimize.EXPERIMENTAL_SPARSITY]),
    )

    model, samples = randomised(mobile_network()), noise(16, 1, 12, 12, 3)
    smaller = {"optimizations": [tf.lite.Optimize.DEFAULT]}
    calibrated = smaller | {"representative_dataset": lambda: ([sample] for sample in samples)}
    wide = tf.lite.TargetSpec([tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8])
    yield "float", from_keras(model)
    yield "hybrid", from_keras(model, **smaller)
    yield "fp16", from_keras(model, **smaller, target_spec=tf.lite.TargetSpec(supported_types=[tf.float16]))
    yield "float_ends", from_keras(model, **calibrated)
    for name, dtype, extra in (
        ("int8", tf.int8, {}),
        ("uint8", tf.uint8, {}),
        ("16x8", tf.int16, {"target_spec": wide}),
    ):
        yield name, from_keras(model, **calibrated, **extra, inference_input_type=dtype, inference_output_type=dtype)


if __name__ == "__main__":
    for name, content in conversions():
        Path(sys.argv[1], f"{name}.tflite").write_bytes(content)
