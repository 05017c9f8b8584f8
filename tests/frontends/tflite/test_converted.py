"""Files made by TensorFlow's converter, against LiteRT."""

import numpy as np
import pytest

from tests.frontends.tflite.editing import each_op_alone, with_float_weights
from tests.frontends.tflite.litert import assert_matches_litert, inner_transposes, run_litert, run_onnx
from workbench.errors import ModelError
from workbench.frontends.tflite import load_tflite

FLOAT_FORMS = ["float", "fp16", "sparse", "hybrid"]
INTEGER_FORMS = ["int8", "uint8", "float_ends", "16x8"]


def noise(*shape):
    return [np.random.default_rng(1).normal(size=shape).astype(np.float32)]


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("family", ["windows", "arithmetic", "movement"])
def test_ops_agree_in_both_layouts(converted, family, batch):
    assert_matches_litert(load_tflite(converted(family)), converted(family), noise(batch, 6, 8, 4))


@pytest.mark.parametrize("shape", [(1, 8, 8, 4), (2, 7, 10, 4)])
def test_a_file_with_dynamic_height_and_width_takes_any_size(converted, shape):
    for input_shapes in (None, shape):
        assert_matches_litert(load_tflite(converted("any_size"), input_shapes), converted("any_size"), noise(*shape))


@pytest.mark.parametrize("form", FLOAT_FORMS)
def test_compressed_weights_give_a_float_model(converted, form):
    model = load_tflite(converted(form))
    assert not model.is_quantized
    assert_matches_litert(model, with_float_weights(converted(form)), noise(3, 12, 12, 3))


@pytest.mark.parametrize("form", INTEGER_FORMS)
def test_an_integer_network_follows_litert(converted, form):
    (ours,) = run_onnx(load_tflite(converted(form)), noise(16, 12, 12, 3)).values()
    ((theirs, _),) = run_litert(converted(form), noise(16, 12, 12, 3)).values()
    assert np.abs(ours - theirs).mean() < np.ptp(theirs) / 255


def test_each_int8_op_is_within_one_step(converted):
    for alone, before in each_op_alone(converted("uint8")):
        inputs = [values for values, _ in run_litert(before, noise(1, 12, 12, 3)).values()]
        assert_matches_litert(load_tflite(alone), alone, inputs, steps=1)


@pytest.mark.parametrize("form", FLOAT_FORMS + INTEGER_FORMS)
def test_layers_have_their_keras_names_and_no_transpose_between_them(converted, form):
    model = load_tflite(converted(form))
    authored = {"stem": "Conv", "stem_relu": "Clip", "depthwise_1": "DepthwiseConv", "squeeze": "ReduceMean"}
    authored |= {"excite": "Dense", "scale": "Mul", "residual": "Add", "max": "MaxPool", "classes": "Dense"}
    assert {name: layer.kind for name, layer in model.layers.items() if name in authored} == authored
    assert "stem_bn" in model.layers["stem"].aliases
    assert inner_transposes(model) == []


def test_one_dimensional_convolutions_stay_channels_first(converted):
    model = load_tflite(converted("sequence"))
    assert_matches_litert(model, converted("sequence"), noise(3, 16, 4))
    assert inner_transposes(model) == []
    assert [model.layers[name].kind for name in ("first", "second", "head")] == ["Conv", "Conv", "Dense"]


def test_attention_on_integer_tokens(converted):
    tokens = np.random.default_rng(1).integers(0, 10, (3, 6), np.int32)
    assert_matches_litert(load_tflite(converted("attention")), converted("attention"), [tokens])


def test_unsupported_ops_are_listed_all_at_once(converted):
    with pytest.raises(ModelError) as caught:
        load_tflite(converted("unreadable"))
    assert all(kind in str(caught.value) for kind in ("UNIQUE", "ATAN2", "RFFT2D", "REAL"))
