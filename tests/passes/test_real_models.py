import onnx
import pytest

from tests import corpus
from tests.passes.graphs import assert_same_outputs, ops, rewritten
from workbench.frontends.from_onnx import load_file
from workbench.frontends.tflite import load_tflite
from workbench.passes import prepare


@pytest.mark.parametrize("name", corpus.HARD_GRAPHS)
def test_hard_graphs_keep_their_outputs(name):
    graph = corpus.hard_graph(name)
    model, tolerance = load_file(graph.path), 1e-2 if name == "fp16_model" else 1e-4
    trace = rewritten(model, graph.feeds()[0], tolerance, verify=True)
    onnx.checker.check_model(trace.model.to_proto(), full_check=True)
    for feed in graph.feeds()[1:6]:
        assert_same_outputs(model, trace.model, feed, tolerance)


@pytest.mark.parametrize("name", corpus.TINY + corpus.LARGE)
def test_real_models_keep_their_outputs(name):
    real = corpus.model(name)
    model, samples = load_file(real.path), real.read_inputs(2)
    trace = prepare(model)
    assert_same_outputs(model, trace.model, samples if isinstance(samples, dict) else {model.inputs[0].name: samples})
    assert not {"Erf", "BatchNormalization", "Constant", "Identity"} & set(ops(trace))


@pytest.mark.parametrize("name", corpus.TINY)
def test_quantized_models_stay_exact(name):
    model = load_tflite(corpus.tiny_file(f"{name}.int8.tflite"))
    rewritten(model, tolerance=0)
