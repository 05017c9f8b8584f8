"""Keras networks for tests."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops


def randomized(model, seed=0):
    """Give biases and batch norms values that are not their neutral defaults."""
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        if weight.name in ("gamma", "moving_variance"):
            weight.assign(rng.uniform(0.5, 1.5, weight.shape))
        elif weight.name in ("bias", "beta", "moving_mean"):
            weight.assign(rng.normal(0, 0.1, weight.shape))
    return model


def reference():
    """The network whose site counts under NVIDIA's placement rules are known."""

    def conv(number, filters, **options):
        return layers.Conv2D(filters, 3, name=f"conv2d_{number}" if number else "conv2d", **options)

    image = keras.Input((32, 32, 3), name="image")
    a = conv(1, 24, activation="relu")(conv(0, 12, activation="relu")(image))
    a = layers.MaxPooling2D(name="max_pooling2d")(a)
    x = conv(3, 24, padding="same")(conv(2, 12, padding="same", activation="relu")(a))
    b = layers.ReLU()(layers.Add(name="add")([x, a]))
    x = conv(5, 24, strides=2, padding="same")(conv(4, 12, padding="same", activation="relu")(b))
    x = layers.ReLU()(layers.Add(name="add_1")([x, conv(6, 24, strides=2, padding="same")(b)]))
    x = layers.Flatten()(layers.MaxPooling2D(name="max_pooling2d_1")(x))
    x = layers.Dense(100, activation="relu", name="dense")(x)
    return randomized(keras.Model(image, layers.Dense(10, name="dense_1")(x)))


def mobile():
    """A nested model, batch norms, a layer called twice, bare operators and a squeeze-and-excite gate."""
    stem = keras.Sequential(
        [
            keras.Input((12, 12, 3)),
            layers.ZeroPadding2D(((0, 1), (0, 1)), name="pad"),
            layers.Conv2D(8, 3, strides=2, use_bias=False, name="conv"),
            layers.BatchNormalization(name="bn"),
            layers.ReLU(6.0, name="relu"),
        ],
        name="stem",
    )
    image = keras.Input((12, 12, 3), name="image")
    x = stem(layers.Rescaling(2.0, -1.0, name="rescale")(image))
    y = layers.BatchNormalization(name="dw_bn")(layers.DepthwiseConv2D(3, padding="same", name="dw")(x))
    y = layers.Activation("swish", name="swish")(y)
    gate = layers.GlobalAveragePooling2D(keepdims=True, name="squeeze")(y)
    y = layers.Multiply(name="excite")([y, layers.Conv2D(8, 1, activation="sigmoid", name="gate")(gate)])
    twice = layers.Conv2D(8, 1, name="twice")
    x = ops.relu(twice(ops.relu(twice(y))) + x)
    x = layers.Concatenate(name="join")([x, layers.SeparableConv2D(4, 3, padding="same", name="separable")(x)])
    x = layers.Dropout(0.2)(layers.Flatten(name="flatten")(layers.AveragePooling2D(2, name="pool")(x)))
    x = layers.BatchNormalization(name="head_bn")(layers.Dense(16, name="hidden")(x))
    return randomized(keras.Model(image, layers.Dense(5, activation="softmax", name="head")(layers.ReLU()(x))))


class Block(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.conv = layers.Conv2D(4, 3, padding="same", name="conv")
        self.norm = layers.BatchNormalization(name="norm")

    def call(self, x, training=None):
        return ops.relu(self.norm(self.conv(x), training=training) + x)


class TensorFlowBlock(Block):
    def call(self, x, training=None):
        return tf.nn.relu(self.norm(self.conv(x), training=training) + x)


class Subclassed(keras.Model):
    def __init__(self, raw=False, **options):
        super().__init__(**options)
        self.first = layers.Conv2D(4, 3, name="first")
        self.block = (TensorFlowBlock if raw else Block)(name="block")
        self.pool = layers.GlobalAveragePooling2D(name="pool")
        self.head = layers.Dense(3, name="head")

    def call(self, x):
        return self.head(self.pool(self.block(self.first(x))))


def subclassed(raw=False):
    model = Subclassed(raw)
    model(np.zeros((1, 12, 12, 3), np.float32))
    return randomized(model)


def encoder():
    """One transformer block on token ids."""
    ids = keras.Input((6,), dtype="int32", name="ids")
    x = layers.Embedding(20, 32, embeddings_initializer="random_normal", name="embed")(ids)
    x = layers.LayerNormalization(name="norm")(x + layers.MultiHeadAttention(2, 16, name="attention")(x, x))
    x = layers.Dense(32, activation="gelu", name="expand")(x)
    return randomized(keras.Model(ids, layers.Dense(3, name="head")(layers.GlobalAveragePooling1D()(x))))
