import numpy as np
import onnx
import onnxruntime
import pytest

from workbench import demo
from workbench.demo import fashion_mnist
from workbench.errors import DataError


def whole_split(name):
    try:
        return fashion_mnist.load(name)
    except DataError as error:
        pytest.skip(str(error))


def accuracy(images, labels):
    logits = onnxruntime.InferenceSession(demo.MODEL).run(None, {"image": images})[0]
    return np.mean(logits.argmax(1) == labels)


def test_the_model_classifies_its_samples():
    with np.load(demo.SAMPLES) as samples:
        assert accuracy(samples["inputs"], samples["labels"]) >= 0.88


def test_the_model_has_something_for_every_view():
    graph = onnx.load(demo.MODEL).graph
    assert {"Pad", "BatchNormalization", "Add", "MaxPool", "AveragePool", "Gemm"} <= {n.op_type for n in graph.node}
    assert any(a.name == "group" and a.i > 1 for node in graph.node for a in node.attribute)


def test_model_and_samples_stay_small():
    assert demo.MODEL.stat().st_size + demo.SAMPLES.stat().st_size < 1.5e6


def test_calibration_comes_from_the_training_split_and_inputs_from_the_test_split():
    (train, _), (test, labels) = whole_split("train"), whole_split("test")
    assert np.bincount(labels).tolist() == [1000] * 10
    with np.load(demo.SAMPLES) as samples:
        np.testing.assert_array_equal(samples["calibration"], train[:256])
        np.testing.assert_array_equal(samples["inputs"], test[:1000])
        np.testing.assert_array_equal(samples["labels"], labels[:1000])


def test_a_missing_data_set_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setenv("FASHION_MNIST_DIR", str(tmp_path))
    with pytest.raises(DataError, match="apt install dataset-fashion-mnist"):
        fashion_mnist.load("test")
