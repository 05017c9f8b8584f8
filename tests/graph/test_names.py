"""The naming rule is part of the recipe format, so these rows may gain company but never change."""

import pytest

import workbench as wb
from tests.nets import Net


def layer_names(*raw):
    """The names for a chain of nodes. One is a Conv if its name says so, and else a Relu."""
    net = Net()
    x = net.input([1, 2, 4, 4])
    for name in raw:
        x = net.conv(x, 2, 2) if name.endswith(("Conv", "BiasAdd", "Conv2D")) else net.relu(x)
        net.nodes[-1].name = name
    return list(wb.load(net.model(x)).source.layers)


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (["/conv1/Conv", "/layer1/layer1.0/conv1/Conv"], ["conv1", "layer1.0.conv1"]),
        (["/layer2/layer2.0/downsample/downsample.0/Conv"], ["layer2.0.downsample.0"]),
        (["/block/conv/Conv", "/block/Relu", "/Relu"], ["block.conv", "block.Relu", "Relu"]),
        (["model/conv2d_2/BiasAdd", "model/activation/Relu"], ["conv2d_2", "activation"]),
        (["model/conv2d/BiasAdd", "model/conv2d/Relu"], ["conv2d", "conv2d.Relu"]),
        (["call/model/a/Conv2D", "call/model/inner/b/Conv2D"], ["a", "inner.b"]),
        (["model/act/Relu;model/conv/BiasAdd;model/conv/Conv2D", "model/b/Relu"], ["conv", "b"]),
        (["encoder/first", "</script><b>", "a b"], ["encoder/first", "</script><b>", "a b"]),
        (["", "", "relu"], ["relu_1", "relu_2", "relu"]),
        (["same", "same", "same_1"], ["same", "same_2", "same_1"]),
    ],
)
def test_layer_names(raw, expected):
    assert layer_names(*raw) == expected


def test_dynamo_exports_are_named_by_their_modules():
    net = Net()
    model = net.model(net.relu(net.conv(net.input([1, 2, 4, 4]), 2, 2, "node_Conv_7"), "node_relu"))
    model.graph.initializer[0].name = model.graph.node[0].input[1] = "stem.conv.weight"
    for node, module in zip(model.graph.node, ("stem.bn", "stem.act"), strict=True):
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(["", "stem", module, "op"]))
    assert list(wb.load(model).model.layers) == ["stem.conv", "stem.act"]


def test_raw_and_absorbed_names_still_select_the_layer():
    net = Net()
    x = net.conv(net.input([1, 2, 4, 4]), 2, 2, "/conv/Conv")
    model = net.model(net.op("BatchNormalization", x, *[[1.0, 1.0]] * 4, name="/bn/BatchNormalization"))
    for name in ("/conv/Conv", "bn", "/bn/BatchNormalization"):
        assert wb.load(model, recipe=wb.Recipe().skip(name)).layers()["quantized"].to_dict() == {"conv": False}
