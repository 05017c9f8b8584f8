import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.passes.graphs import normal, ops, parse, refusal, rewritten, run
from workbench.errors import WorkbenchError
from workbench.graph.nodes import attribute
from workbench.passes import prepare
from workbench.passes.padding import explicit_padding

IMAGE = "(float[1,2,8,8] x) => (float[?,?,?,?] y)"
BORDER = [0, 0, 1, 1, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("window", "expected"),
    {
        (17, 1, 2, 1, 1): (1, 1), (18, 1, 2, 0, 1): (0, 1), (18, 1, 2, 1, 0): (1, 0), (18, 2, 3, 1, 1): (1, 0),
        (25, 2, 3, 1, 1): (1, 1), (18, 1, 4, 1, 2): (1, 2), (18, 1, 4, 2, 1): (2, 1), (19, 1, 4, 2, 2): (2, 2),
        (19, 1, 5, 1, 2): (1, 2), (19, 1, 5, 0, 2): (0, 2), (19, 1, 5, 1, 0): (1, 0), (41, 2, 21, 8, 10): (8, 10),
        (41, 3, 21, 10, 10): (10, 9), (42, 3, 21, 10, 10): (10, 8), (42, 3, 21, 9, 10): (9, 9),
        (41, 3, 21, 10, 6): (10, 6),
    }.items(),
)  # fmt: skip
def test_reference_rows(window, expected):
    assert explicit_padding(*window) == expected


def test_dilation_and_ceil_mode_decide_what_is_read():
    assert explicit_padding(18, 2, 2, 1, 1) == (1, 1)
    assert explicit_padding(18, 2, 2, 1, 1, dilation=2) == (1, 0)
    assert explicit_padding(18, 2, 3, 1, 1, ceil_mode=True) == (1, 1)


@pytest.mark.parametrize(
    ("window", "cause"),
    [((8, 0, 3, 1, 1), "stride is 0"), ((2, 1, 5, 1, 1), "does not fit"), ((8.5, 1, 3, 0, 0), "n is 8.5")],
)
def test_an_impossible_window_is_an_error(window, cause):
    with pytest.raises(WorkbenchError, match=cause):
        explicit_padding(*window)


def test_the_reference_pad_folds_into_its_conv():
    body = 'p = Pad(x, pads) y = Conv<strides=[2,2], auto_pad="VALID">(p, w)'
    model = parse(
        "(float[1,64,76,75] x) => (float[?,?,?,?] y)", body, pads=[0, 0, 2, 1, 0, 0, 1, 1], w=normal(4, 64, 5, 3)
    )
    (conv,) = rewritten(model).model.graph
    assert conv.inputs[0].name == "x" and list(attribute(conv, "pads")) == [2, 1, 1, 1]


def test_a_channels_last_pad_folds_through_its_transpose():
    body = "p = Pad(x, pads, , axes) t = Transpose<perm=[0,3,1,2]>(p) y = Conv<group=8>(t, w)"
    trace = rewritten(parse(IMAGE, body, pads=[2, 1, 0, 3], axes=[1, -2], w=normal(8, 1, 3, 3)))
    assert list(trace.model.layers) == ["t", "y"] and trace.model.layers["y"].aliases == ("p",)


def test_a_pad_stays_for_its_other_consumers():
    body = "p = Pad(x, pads) c = Conv(p, w) y = Add(c, p)"
    trace = rewritten(parse(IMAGE, body, pads=BORDER, w=normal(2, 2, 1, 1)))
    assert ops(trace)["Pad"] == 1 and trace.model.layers["c"].node.inputs[0].name == "x"


def test_max_pool_takes_a_pad_after_a_relu():
    body = "r = Relu(x) p = Pad(r, pads) y = MaxPool<kernel_shape=[3,3]>(p)"
    assert "Pad" not in ops(rewritten(parse(IMAGE, body, pads=BORDER)))


@pytest.mark.parametrize(
    ("body", "pads", "reason"),
    [
        ("p = Pad(x, pads, fill) y = Conv(p, w)", BORDER, "this Pad with -1.5"),
        ('p = Pad<mode="reflect">(x, pads) y = Conv(p, w)', BORDER, "reflect"),
        ("p = Pad(x, pads) y = Conv(p, w)", [1, 0, 0, 0, 0, 0, 0, 0], "batch"),
        ("p = Pad(x, pads) y = Conv<group=2>(p, w)", [0, 1, 0, 0, 0, 1, 0, 0], "channels"),
        ("p = Pad(x, pads) y = Conv(p, w)", [0, 0, -1, 0, 0, 0, 0, 0], "crops"),
        ("p = Pad(x, pads) y = MaxPool<kernel_shape=[3,3]>(p)", BORDER, "negative"),
        ("p = Pad(x, pads) y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(p)", BORDER, "count in the average"),
        ("p = Pad(x, pads) y = AveragePool<kernel_shape=[1,1]>(p)", BORDER, "smaller than its kernel"),
    ],
)
def test_near_matches_are_refused_with_the_reason(body, pads, reason):
    trace = rewritten(parse(IMAGE, body, pads=pads, fill=-1.5, w=normal(2, 2, 3, 3)))
    assert reason in refusal(trace, "fold_pad") and ops(trace)["Pad"] == 1


@pytest.mark.parametrize(("scale", "left"), [("s", 0), ("other", 1)])
def test_a_quantized_pad_folds_only_on_one_grid(scale, left):
    body = f"""q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) p = Pad(d, pads)
               r = QuantizeLinear(p, {scale}, z) e = DequantizeLinear(r, {scale}, z) y = Conv(e, w)"""
    model = parse(IMAGE, body, pads=BORDER, s=0.02, other=0.3, z=np.int8(3), w=normal(2, 2, 3, 3))
    assert ops(rewritten(model))["Pad"] == left


def test_a_ceil_mode_window_that_would_start_in_the_padding_is_not_counted():
    body = "p = AveragePool<kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1>(x) y = Shape(p)"
    model = parse("(float[1,1,9] x) => (int64[3] y)", body)
    assert run(prepare(model).model, {"x": normal(1, 1, 9)})[0].tolist() == [1, 1, 5]


def test_such_a_window_does_not_fail_onnxs_checker_beside_one_that_overhangs():
    body = "y = MaxPool<kernel_shape=[1,3], strides=[3,2], ceil_mode=1>(x)"
    trace = rewritten(parse("(float[1,2,8,8] x) => (float[?,?,?,?] y)", body))
    assert list(trace.model.outputs[0].shape) == [1, 2, 3, 4]


def test_a_kernel_that_does_not_fit_is_an_error():
    model = parse("(float[1,2,3,4] x) => (y)", "y = Conv<dilations=[2,2], strides=[3,3]>(x, w)", w=normal(2, 2, 3, 3))
    with pytest.raises(WorkbenchError, match="'y' is empty: along axis 2 its kernel spans 5"):
        prepare(model)


def test_same_stays_where_runtimes_disagree_on_it():
    body = 'y = Conv<auto_pad="SAME_UPPER", strides=[4,4]>(x, w)'
    assert "runtimes disagree" in refusal(rewritten(parse(IMAGE, body, w=normal(2, 2, 1, 1))), "trim_padding")


def test_same_stays_where_it_depends_on_a_dynamic_size():
    body = 'c = Conv<auto_pad="SAME_UPPER">(x, w) y = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(c, w)'
    trace = rewritten(parse("(float[1,2,H,W] x) => (float[?,?,?,?] y)", body, w=normal(2, 2, 2, 3)))
    assert list(attribute(trace.model.layers["c"].node, "pads")) == [0, 1, 1, 1]
    assert refusal(trace, "trim_padding").startswith("y: SAME")


@st.composite
def padded_windows(draw):
    rank = draw(st.integers(1, 2))
    op = draw(st.sampled_from(["Conv", "AveragePool", "MaxPool"]))
    mode = draw(st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))

    def some(low, high, count=rank):
        return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    sizes, kernel, outer = some(1, 12), some(1, 4), some(0, 2, 2 * rank)
    dilations = some(1, 1 if mode.startswith("SAME") else 2)
    assume(all((k - 1) * d < n for n, k, d in zip(sizes, kernel, dilations, strict=True)))
    # ONNX Runtime fails on a SAME pool whose stride exceeds its kernel.
    strides = [draw(st.integers(1, k if op != "Conv" and mode.startswith("SAME") else 4)) for k in kernel]
    attributes = f'kernel_shape={kernel}, strides={strides}, dilations={dilations}, auto_pad="{mode}"'
    if mode == "NOTSET":
        attributes += f", pads={[draw(st.integers(0, k + 1 if op == 'Conv' else k - 1)) for k in kernel * 2]}"
    if op != "Conv":
        attributes += f", ceil_mode={draw(st.integers(0, 1))}"
    if op == "AveragePool":
        attributes += f", count_include_pad={draw(st.integers(0, 1))}"
    first = draw(st.sampled_from(["Relu", "Neg"]))
    source = draw(st.sampled_from(["p", "r"])) + (", w" if op == "Conv" else "")
    return parse(
        f"(float{[1, 2, *sizes]} x) => (float[{','.join('?' * (rank + 2))}] y)",
        f"r = {first}(x) p = Pad(r, pads) y = {op}<{attributes}>({source})",
        # Some of these can't be written so that ONNX's checker counts their windows rightly before opset 22.
        opset=22 if "count_include_pad=1" in attributes or max(dilations) > 1 else 21,
        pads=[0, 0, *outer[:rank], 0, 0, *outer[rank:]],
        w=normal(3, 2, *kernel),
    )


@settings(max_examples=300)
@given(padded_windows())
def test_random_windows_keep_their_outputs(model):
    rewritten(model)
