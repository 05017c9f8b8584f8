"""Inlining, the opset upgrade and float32."""

import numpy as np
import pytest

from tests.passes.graphs import norm_constants, normal, ops, parse, rewritten, run
from workbench.errors import ModelError
from workbench.passes import prepare

IMAGE = "(float[1,2,5,7] x) => (float[?,?,?,?] y)"
FUNCTIONS = """
<domain: "local", opset_import: ["": 12]>
Unit <slope: float = 0.5> (x, w, b) => (y, same) {
    [conv] c = Conv(x, w, b)
    [act] r = LeakyRelu<alpha: float = @slope>(c)
    y = Softmax(r)
    same = Identity(x)
}
<domain: "local", opset_import: ["": 12, "local": 1]>
Pair (x, w) => (y) {
    [first] a, s = local.Unit(x, w)
    [second] y, t = local.Unit<slope = 0.125>(a, w)
}
"""


def test_inlined_layers_are_named_after_their_calls():
    body = "[block1] a, s = local.Unit(x, w, b) [block2] p = local.Pair(a, w) y = Add(p, s)"
    model = rewritten(parse(IMAGE, body, 12, FUNCTIONS, w=normal(2, 2, 1, 1), b=normal(2))).model
    assert [name for name, layer in model.layers.items() if layer.op == "Conv"] == [
        "block1", "block2.first", "block2.second",
    ]  # fmt: skip
    assert model.layers["block1.act"].op == "LeakyRelu" and "block1.conv" in model.layers["block1"].aliases
    assert not model.ir.functions


def test_a_function_that_calls_itself_is_an_error():
    function = '<domain: "local", opset_import: ["local": 1]> Again (x) => (y) { y = local.Again(x) }'
    with pytest.raises(ModelError, match="calls itself"):
        prepare(parse(IMAGE, "y = local.Again(x)", 21, function))


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, 'y = Upsample<mode="nearest", scales=[1.0, 1.0, 1.5, 2.5]>(x)'),
        (7, "y = BatchNormalization<spatial=1>(x, g, b, m, v)"),
        (9, 'y = Upsample<mode="linear">(x, up)'),
        (9, "y = Slice<starts=[1, -3], ends=[4, 100], axes=[2, 3]>(x)"),
        (9, "y, i = TopK<k=3>(x)"),
        (9, "y, mask = Dropout<ratio=0.5>(x)"),
        (9, "i = ArgMax<axis=3>(x) u = ReduceMin<axes=[3]>(x) y = Scatter<axis=3>(x, i, u)"),
        (10, "y = Clip<max=0.5>(x)"),
        (10, "y = Pad<pads=[0,0,1,2,0,0,3,0], value=1.5>(x)"),
        *(
            (10, f'y = Resize<mode="{mode}">(x, {to})')
            for mode in ("nearest", "linear")
            for to in ("up", "down", "both")
        ),
        (11, 'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor">(x, none, both)'),
        (11, "y = Resize(x, none, none, size)"),
        *(
            (12, f"y = {op}{axis}(x)")
            for op in ("Softmax", "LogSoftmax", "Hardmax")
            for axis in ("", "<axis=2>", "<axis=3>")
        ),
        (12, "s = Squeeze<axes=[0]>(x) u = Unsqueeze<axes=[2]>(s) y = ReduceSum<axes=[-1]>(u)"),
        (12, "a, y = Split<axis=3, split=[3, 4]>(x)"),
        (15, "y = RoiAlign<output_height=2, output_width=2>(x, box, zero)"),
        (17, "a, y = Split<axis=1>(x)"),
        (17, "a = ReduceMean<axes=[2]>(x) c = ReduceL2(x) y = Add(a, c)"),
        (17, 'y = GridSample<mode="bicubic">(x, grid)'),
        (17, "t = Transpose<perm=[0,2,3,1]>(x) y = DFT(t)"),
        (17, "y = AveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1, count_include_pad=1>(x)"),
    ],
)
def test_the_upgrade_keeps_what_the_old_op_computed(opset, body):
    constants = {
        "up": [1, 1, 1.5, 2.5], "down": [1, 1, 0.6, 0.75], "both": [1, 1, 0.6, 1.7], "none": np.zeros(0, np.float32),
        "size": [1, 2, 9, 4], "box": [[0.5, 1, 4, 3]], "zero": [0], "grid": normal(1, 3, 3, 2), **norm_constants(2),
    }  # fmt: skip
    assert rewritten(parse(IMAGE, body, opset, **constants)).model.opset == 21


def test_the_upgrade_reaches_subgraphs_and_copies_no_weights():
    body = """c = Conv(x, w) y = If<then_branch = t () => (float[?,?,?,?] o) { o = Softmax(c) },
                                    else_branch = e () => (float[?,?,?,?] o) { o = Clip<min=0.0>(c) }>(go)"""
    model = parse("(float[1,2,5,7] x, bool go) => (float[?,?,?,?] y)", body, 10, w=normal(2, 2, 1, 1))
    for go in (True, False):
        result = rewritten(model, {"x": normal(1, 2, 5, 7), "go": np.array(go)}).model
    assert result.values["w"].const_value is model.values["w"].const_value


@pytest.mark.parametrize("opset", [17, 21])
def test_the_runtimes_own_qdq_ops_become_the_standard_ones(opset):
    body = "q = com.microsoft.QuantizeLinear(x, s, z) d = com.microsoft.DequantizeLinear(q, s, z) y = Relu(d)"
    result = rewritten(parse(IMAGE, body, opset, s=1e-3, z=np.int16(5)), tolerance=0).model
    assert result.is_quantized and result.values["d"].shape == (1, 2, 5, 7)


def test_float16_runs_in_float32_behind_the_same_interface():
    body = "c = Conv(x, w) k = Constant<value = float16 {15360}>() f = Cast<to=1>(c) h = Cast<to=10>(f) y = Max(h, k)"
    signature = "(float16[1,2,5,7] x) => (float16[1,2,5,7] y, float16[1,2,5,7] c)"
    trace = rewritten(parse(signature, body, 17, w=normal(2, 2, 1, 1).astype(np.float16)), tolerance=1e-2)
    halves = {name for name, value in trace.model.values.items() if value.dtype.name == "FLOAT16"}
    assert halves == {"x", "y", "c"} and ops(trace) == {"Cast": 3, "Conv": 1, "Max": 1}


def test_float64_products_run_in_float32():
    model = parse("(double[2,3] x) => (double[2,4] y)", "y = MatMul(x, w)", w=normal(3, 4).astype(np.float64))
    assert rewritten(model).model.layers["y"].weight.dtype.name == "FLOAT"


def test_float64_arithmetic_on_indices_stays_exact():
    model = parse("(int64[1] x) => (int64[1] y)", "d = Cast<to=11>(x) f = Floor(d) y = Cast<to=7>(f)")
    assert run(prepare(model).model, {"x": np.array([2**40 + 1])})[0] == 2**40 + 1


def test_bfloat16_weights_are_widened_exactly():
    body = "h = Cast<to=16>(x) w = Constant<value = bfloat16[1,1] {16416}>() p = MatMul(h, w) y = Cast<to=1>(p)"
    trace = prepare(parse("(float[1,1] x) => (float[1,1] y)", body), verify=True)
    assert run(trace.model, {"x": np.float32([[2]])})[0] == 5  # 16416 = 0x4020 = 2.5
