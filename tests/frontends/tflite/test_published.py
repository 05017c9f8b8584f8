"""The MLPerf Tiny files, against LiteRT."""

import json

import numpy as np
import pytest

import workbench as wb
from tests import corpus
from tests.frontends.tflite.editing import each_op_alone, unpack, with_float_weights
from tests.frontends.tflite.litert import assert_matches_litert, inner_transposes, run_litert
from workbench.frontends import load_model
from workbench.frontends.tflite import load_tflite
from workbench.graph import nodes
from workbench.passes import prepare


def samples(name):
    return [corpus.model(name).read_inputs(4)]


@pytest.mark.parametrize("name", corpus.TINY)
def test_a_float_file_keeps_its_outputs_through_the_passes(name):
    path = corpus.tiny_file(f"{name}.float.tflite")
    model = load_model(path)
    for form in (model, prepare(model).model):
        assert_matches_litert(form, path.read_bytes(), samples(name))
        assert inner_transposes(form) == []


@pytest.mark.filterwarnings("ignore::workbench.errors.AccuracyWarning")
@pytest.mark.parametrize("name", corpus.TINY)
def test_a_float_file_compiles_with_no_cpu_ops(name):
    path, x = corpus.tiny_file(f"{name}.float.tflite"), corpus.model(name).read_calibration(16)
    assert wb.load(path, x, target="ethos-u55-128").compile().summary["cpu_ops"] == []


def test_a_hybrid_file_is_a_float_model():
    content = corpus.tiny_file("dscnn.hybrid.tflite").read_bytes()
    model = load_tflite(content)
    assert not model.is_quantized
    assert_matches_litert(model, with_float_weights(content), samples("dscnn"))


@pytest.mark.parametrize("name", ["resnet8", "dscnn", "autoencoder"])
def test_each_int8_op_is_within_one_step(name):
    for alone, before in each_op_alone(corpus.tiny_file(f"{name}.int8.tflite").read_bytes()):
        inputs = [values for values, _ in run_litert(before, samples(name)).values()]
        assert_matches_litert(load_tflite(alone), alone, inputs, steps=1)


@pytest.mark.parametrize("name", corpus.TINY)
def test_an_int8_file_keeps_every_scale_and_zero_point(name):
    content = corpus.tiny_file(f"{name}.int8.tflite").read_bytes()
    grids = [tensor.quantization for tensor in unpack(content).subgraphs[0].tensors]
    theirs = {(tuple(q.scale), tuple(q.zeroPoint)) for q in grids if q is not None and q.scale is not None}
    model = load_tflite(content)
    dequantizers = [node for node in model.graph if node.op_type == "DequantizeLinear"]
    assert {tuple(tuple(np.ravel(nodes.constant(v))) for v in node.inputs[1:]) for node in dequantizers} == theirs
    assert inner_transposes(model) == []


@pytest.mark.parametrize("kind", ["float", "int8"])
@pytest.mark.parametrize("name", corpus.TINY)
def test_layers_are_named_as_in_the_keras_model(name, kind):
    with pytest.importorskip("h5py").File(corpus.tiny_file(f"{name}.h5")) as file:
        keras_layers = json.loads(file.attrs["model_config"])["config"]["layers"]
    kinds = {"Conv2D": "Conv", "DepthwiseConv2D": "DepthwiseConv", "Dense": "Dense", "Add": "Add"}
    authored = {layer["name"]: kinds[layer["class_name"]] for layer in keras_layers if layer["class_name"] in kinds}
    model = load_model(corpus.tiny_file(f"{name}.{kind}.tflite"))
    assert {layer.name: layer.kind for layer in model.layers.values() if layer.kind in kinds.values()} == authored
