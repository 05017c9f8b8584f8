"""What ONNX Runtime really does with our models, read from the graph that a default session optimises."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import workbench as wb
from tests.nets import Net, decibels, optimized_ops, run, samples, small_cnn

X = samples(3, 8, 8)
FLOAT_CONVS = {"Conv", "FusedConv"}


def quantized(recipe, model=None, data=X):
    return wb.load(model or small_cnn(), data, recipe=recipe).quantize()


def test_every_layer_becomes_an_integer_kernel(tmp_path):
    bench = wb.load(small_cnn(), X)
    ops = optimized_ops(bench.quantize().to_proto(), tmp_path)
    assert (ops.count("QLinearConv"), ops.count("QLinearAdd"), ops.count("QGemm")) == (2, 1, 1)
    assert ops.count("QuantizeLinear") == 1
    assert not {"DequantizeLinear", "Relu"} & set(ops)
    assert bench.layers()["integer_kernel"].all()


def test_types_are_uint8_activations_int8_weights_and_int32_biases():
    graph = quantized(wb.Recipe()).to_proto().graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    writers = {node.output[0]: node for node in graph.node}
    x, weights, bias = (writers[name] for name in next(n for n in graph.node if n.name == "conv2").input)
    assert stored[x.input[2]].dtype == np.uint8
    assert (stored[weights.input[0]].dtype, stored[weights.input[1]].shape) == (np.int8, (8,))
    assert stored[bias.input[0]].dtype == np.int32


def test_the_scale_is_shared_through_pooling_and_reshapes():
    encodings = quantized(wb.Recipe()).encodings
    ends = [("add", "output", 0), ("pool", "output", 0), ("flatten", "output", 0), ("fc", "input", 0)]
    assert len({(float(encodings[end].scale), int(encodings[end].zero_point)) for end in ends}) == 1


def chain():
    net = Net()
    first = net.op(
        "MaxPool", net.relu(net.conv(net.input(["N", 3, 8, 8]), 3, 8, "a")), name="pool", kernel_shape=[1, 1]
    )
    return net.model(net.conv(net.relu(net.conv(first, 8, 8, "b")), 8, 4, "c"))


@pytest.mark.parametrize(
    "recipe",
    [wb.Recipe().skip("b"), wb.Recipe().skip("b", "pool"), wb.Recipe().quantize("b", weights=False)],
    ids=["skipped", "skipped with the pool before it", "float weights"],
)
def test_a_float_conv_between_integer_ones_stays_float(recipe, tmp_path):
    bench = wb.load(chain(), X, recipe=recipe)
    ops = optimized_ops(bench.quantize().to_proto(), tmp_path)
    assert (ops.count("QLinearConv"), sum(op in FLOAT_CONVS for op in ops)) == (2, 1)
    assert bench.layers()["integer_kernel"][["a", "b", "c"]].tolist() == [True, False, True]


@pytest.mark.parametrize(("layer", "kernel"), [("add", "QLinearAdd"), ("fc", "QGemm")])
def test_other_skipped_layers_stay_float(layer, kernel, tmp_path):
    assert kernel not in optimized_ops(quantized(wb.Recipe().skip(layer)).to_proto(), tmp_path)


@pytest.mark.parametrize("batch", [1, "N"])
def test_dense_layers_on_tokens_run_in_integers_unless_skipped(batch, tmp_path):
    net = Net()
    hidden = net.linear(net.relu(net.linear(net.input([batch, 6, 16]), 16, 16, "a")), 16, 16, "b")
    model = net.model(
        net.linear(net.op("LayerNormalization", net.linear(hidden, 16, 16, "c"), np.ones(16)), 16, 4, "d")
    )
    bench = wb.load(model, samples(6, 16))
    for skipped in ([], ["b"]):
        bench.recipe = wb.Recipe().skip(skipped)
        ops = optimized_ops(bench.quantize().to_proto(), tmp_path)
        assert sum(op in ("Gemm", "FusedGemm", "MatMul", "FusedMatMul") for op in ops) == len(skipped)
        assert sum(op in ("QGemm", "QLinearMatMul", "MatMulIntegerToFloat") for op in ops) == 4 - len(skipped)
        assert bench.layers()["integer_kernel"][list("abcd")].tolist() == [True, not skipped, True, True]


def test_the_column_shows_a_quantized_layer_that_runs_in_float():
    bench = wb.load(small_cnn(), X, recipe=wb.Recipe().quantize("conv2", activations=wb.Scheme(bits=16)))
    row = bench.layers().loc["conv2"]
    assert row["quantized"] and not row["integer_kernel"] and row["activation_bits"] == 16


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("role", ["weights", "activations"])
def test_each_bit_is_worth_about_six_decibels(role, symmetric):
    other = {"weights": "activations", "activations": "weights"}[role]
    figures = []
    for bits in (2, 3, 4, 5, 6, 7, 8, 16):
        options = {role: wb.Scheme(bits=bits, symmetric=symmetric), other: False}
        result = (
            wb.load(small_cnn(), X, recipe=wb.Recipe().quantize(**options).calibrate(wb.MinMax())).snapshot().quantized
        )
        result.validate()
        figures.append(decibels(run(small_cnn(), X)[0], run(result.to_proto(), X, optimize=False)[0]))
    assert np.all(np.diff(figures) > 2)
    assert 18 < figures[6] - figures[2] < 32
    assert figures[-1] > 70


@pytest.mark.parametrize("weight_bits", [8, 16])
def test_a_bias_survives_16_bit_activations(weight_bits):
    net = Net()
    weights = net.weights(4, 3, 1, 1, fan_in=3) * np.array([1e-6, 1, 1, 1]).reshape(4, 1, 1, 1)
    model = net.model(net.op("Conv", net.input([1, 3, 8, 8]), weights, [3.0, 0, 0, 0]))
    recipe = wb.Recipe().quantize(activations=wb.Scheme(bits=16), weights=wb.Scheme(bits=weight_bits))
    np.testing.assert_allclose(run(quantized(recipe, model).to_proto(), X)[0][:, 0], 3, rtol=1e-3)


def test_narrow_activations_never_reach_the_lowest_integer():
    scheme = wb.Scheme(symmetric=True, narrow_range=True, signed=True)
    proto = quantized(wb.Recipe().quantize("conv1", range=(-1, 1), activations=scheme)).to_proto()
    integers = next(node.output[0] for node in proto.graph.node if node.op_type == "QuantizeLinear")
    proto.graph.output.append(onnx.ValueInfoProto(name=integers))
    assert run(proto, X, optimize=False)[-1].min() == -127


def test_packed_weights_take_half_the_bytes_for_the_same_result():
    loose, packed = (quantized(wb.Recipe().quantize(weights=wb.Scheme(bits=4, packed=p))) for p in (False, True))
    packed.validate()
    weights = 8 * 3 * 9 + 8 * 8 * 9 + 128 * 10
    assert loose.size_bytes - packed.size_bytes == pytest.approx(weights / 2, abs=30)
    np.testing.assert_array_equal(*(run(each.to_proto(), X, optimize=False)[0] for each in (loose, packed)))


def test_a_fixed_range_replaces_the_calibrators():
    encodings = quantized(wb.Recipe().quantize("conv1", range=(-2.0, 2.0)).quantize("fc", range=(0, 5.1))).encodings
    assert encodings["conv1", "input", 0].scale == pytest.approx(4 / 255)
    assert encodings["fc", "input", 0].scale == encodings["add", "output", 0].scale == pytest.approx(0.02)


def test_size_is_bytes_on_disk(tmp_path):
    result = quantized(wb.Recipe())
    assert result.save(tmp_path / "a folder" / "模型.onnx").stat().st_size == result.size_bytes


def test_a_dense_layer_keeps_its_16_bits_in_a_default_session():
    net, x = Net(), samples(64)
    model = net.model(net.dense(net.input([1, 64]), 64, 32))
    result = quantized(wb.Recipe().quantize(activations=wb.Scheme(bits=16)), model, x)
    result.validate()
    assert decibels(*(run(result.to_proto(), x, optimize)[0] for optimize in (False, True))) > 80


def test_a_model_of_the_newest_opset_that_the_runtime_loads_is_quantized():
    model, x = small_cnn(), samples(3, 8, 8)
    model.opset_import[0].version = 28  # ONNX Runtime 1.32 has no QuantizeLinear of this opset
    assert decibels(run(small_cnn(), x)[0], run(wb.load(model, x).quantize().to_proto(), x)[0]) > 25
