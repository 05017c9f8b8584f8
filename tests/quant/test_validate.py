"""`validate()` must catch each way in which a saved model can differ from its plan."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import workbench as wb
from tests.nets import samples, small_cnn


@pytest.fixture(scope="module")
def quantized():
    recipe = wb.Recipe().skip("fc").quantize("conv1", weights=wb.Scheme(bits=5), activations=wb.Scheme(bits=6))
    return wb.load(small_cnn(), samples(3, 8, 8), recipe=recipe).quantize()


def node(graph, name):
    return next(each for each in graph.node if each.name == name)


def changed(node_name, index, change):
    def spoil(graph):
        tensor = next(each for each in graph.initializer if each.name == node(graph, node_name).input[index])
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(numpy_helper.to_array(tensor))), tensor.name))

    return spoil


def wrong_axis(graph):
    node(graph, "conv2/weight/dq").attribute[0].i = 1


def bypassed_input(graph):
    node(graph, "conv1").input[0] = "x"


def bypassed_output(graph):
    node(graph, "add").input[0] = node(graph, "conv2").output[0]


def missing_clip(graph):
    node(graph, "conv1/input/q").input[0] = "x"


def stray_pair(graph):
    fc, parameters = graph.node.pop(), node(graph, "conv2/output/q").input[1:]
    graph.node.append(helper.make_node("QuantizeLinear", [fc.input[0], *parameters], ["q"], "stray"))
    graph.node.append(helper.make_node("DequantizeLinear", ["q", *parameters], ["dq"], "stray_dq"))
    fc.input[0] = "dq"
    graph.node.append(fc)


def mismatched_pair(graph):
    node(graph, "conv2/output/dq").input[1] = node(graph, "conv1/input/q").input[1]


def lost_layer(graph):
    node(graph, "conv2").name = "other"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (changed("conv2/output/q", 1, lambda scale: scale * 2), "output 0 of 'conv2' has another scale"),
        (changed("conv2/output/q", 1, lambda scale: scale * 0), "not positive and finite"),
        (changed("conv2/output/q", 1, lambda scale: scale * np.nan), "not positive and finite"),
        (changed("conv2/output/q", 2, lambda zero: zero + 1), "another zero point"),
        (changed("conv2/output/q", 2, lambda zero: zero.astype(np.int8)), "int8"),
        (changed("conv2/weight/dq", 2, lambda zero: zero + 1), "zero point off the middle"),
        (changed("conv1/weight/dq", 0, lambda weights: weights * 2), r"integers outside \(-15, 15\)"),
        (changed("conv2/bias/dq", 1, lambda scale: scale * 2), "bias scale"),
        (changed("conv2/bias/dq", 0, lambda bias: bias.astype(np.int8)), "not int32"),
        (wrong_axis, "along axis 1, but its output channels are axis 0"),
        (bypassed_input, "input 0 of 'conv1' has no DequantizeLinear"),
        (bypassed_output, "output 0 of 'conv2' is not read by one QuantizeLinear alone"),
        (missing_clip, "input 0 of 'conv1' has no Clip"),
        (stray_pair, "'stray' is at no site"),
        (mismatched_pair, "another scale"),
        (lost_layer, "'conv2' is missing"),
    ],
)
def test_a_broken_model_is_caught(quantized, spoil, message, tmp_path):
    proto = quantized.to_proto()
    spoil(proto.graph)
    onnx.save(proto, tmp_path / "broken.onnx")
    with pytest.raises(wb.WorkbenchError, match=message):
        quantized.validate(tmp_path / "broken.onnx")


def test_the_saved_file_is_valid(quantized, tmp_path):
    assert quantized.validate(quantized.save(tmp_path / "model.onnx")).sites == len(quantized.plan.sites())
