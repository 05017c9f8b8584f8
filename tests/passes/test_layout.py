"""Transposes and Reshapes."""

import numpy as np
import pytest

from tests.passes.graphs import assert_same_outputs, normal, ops, parse, refusal, rewritten

TO_FIRST, TO_LAST = "Transpose<perm=[0,3,1,2]>", "Transpose<perm=[0,2,3,1]>"
IMAGE = "(float[N,3,5,4] x) => (float[?,?,?,?] y)"


@pytest.mark.parametrize(
    "between",
    [
        "e = Relu(l)",
        "m = Mul(l, k) s = Sigmoid(m) e = Mul(s, l)",
        f"r = {TO_LAST}(x) e = Add(l, r)",
        "a, b = Split<axis=-1>(l, parts) e = Concat<axis=3>(b, a)",
        'e = Pad<mode="edge">(l, pads)',
        "e = Slice(l, starts, ends)",
        "m = ReduceMean(l, hw) s = Softmax(m) e = PRelu(l, s)",
        "q = QuantizeLinear(l, half) e = DequantizeLinear(q, half)",
    ],
)
def test_transposes_between_convolutions_cancel(between):
    body = f"c = Conv(x, w) l = {TO_LAST}(c) {between} f = {TO_FIRST}(e) y = Conv(f, w)"
    constants = {"parts": [1, 2], "pads": [0, 1, 2, 0, 0, 0, 1, 0], "starts": [0, 1], "ends": [9, 3], "hw": [1, 2]}
    trace = rewritten(parse(IMAGE, body, w=normal(3, 3, 1, 1), k=normal(3), half=0.5, **constants))
    assert "Transpose" not in ops(trace)


def test_a_channels_last_bias_reaches_its_conv():
    body = f"c = Conv(x, w) l = {TO_LAST}(c) a = Add(l, k) f = {TO_FIRST}(a) y = Relu(f)"
    assert ops(rewritten(parse(IMAGE, body, w=normal(3, 3, 1, 1), k=normal(3)))) == {"Conv": 1, "Relu": 1}


@pytest.mark.parametrize(
    "head",
    [
        "f = Flatten(r) y = Gemm<transB=1>(f, rows)",
        "f = Reshape(r, flat) y = MatMul(f, columns)",
        "y = ReduceMax<keepdims=0>(r, hw)",
    ],
)
def test_the_head_absorbs_the_last_transpose(head):
    constants = {"rows": normal(2, 60), "columns": normal(60, 2), "flat": [-1, 60], "hw": [1, 2]}
    model = parse("(float[N,3,5,4] x) => (float[N,?] y)", f"l = {TO_LAST}(x) r = Relu(l) {head}", **constants)
    assert "Transpose" not in ops(rewritten(model, {"x": normal(2, 3, 5, 4)}))


def test_an_output_in_the_middle_keeps_its_layout():
    signature = "(float[1,3,5,4] x) => (float[1,5,4,3] r, float[1,3,5,4] y)"
    assert ops(rewritten(parse(signature, f"l = {TO_LAST}(x) r = Relu(l) y = {TO_FIRST}(r)")))["Transpose"] == 1


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("f = Flatten(x) u = Unsqueeze(f, one) y = Reshape(u, rows)", {"Reshape": 1}),
        ("f = Flatten<axis=2>(x) r = Relu(f) y = Reshape(r, rows)", {"Relu": 1, "Reshape": 1}),
        ("f = Flatten<axis=2>(x) r = Relu(f) y = Reshape(r, same)", {"Relu": 1}),
        ("u = Unsqueeze(x, one) t = Transpose<perm=[0,2,3,1]>(u) s = Squeeze(t, two) y = Neg(s)", {"Neg": 1}),
    ],
)
def test_reshapes_merge_for_every_batch_size(body, expected):
    model = parse("(float[N,4,6] x) => (float[?,?,?] y)", body, one=[1], two=[3], rows=[-1, 3, 8], same=[-1, 4, 6])
    trace = rewritten(model)
    assert ops(trace) == expected
    assert_same_outputs(model, trace.model, {"x": normal(3, 4, 6)})


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (  # a Keras Conv1D with its bias and norm
            "u = Unsqueeze(x, two) c = Conv(u, w) s = Squeeze(c, two) a = Add(s, k) m = Mul(k, a) y = Relu(m)",
            ["Unsqueeze", "Conv", "Relu", "Squeeze"],
        ),
        (  # a Keras Dense on tokens
            "f = Flatten<axis=2>(x) p = MatMul(f, d) r = Reshape(p, back) y = Add(r, b)",
            ["Flatten", "Gemm", "Reshape"],
        ),
        (
            "f = Flatten<axis=2>(x) p = MatMul(f, d) r = Reshape(p, back) y = Add(r, k)",
            ["Flatten", "MatMul", "Reshape", "Add"],
        ),
        ("f = Flatten<axis=2>(x) s = Softmax(f) y = Reshape(s, back)", ["Softmax"]),
        ("f = Flatten(x) s = Softmax(f) y = Reshape(s, back)", ["Flatten", "Softmax", "Reshape"]),
    ],
)
def test_a_reshape_makes_way_only_where_the_channels_line_up(body, expected):
    constants = {"w": normal(4, 4, 1, 1), "d": normal(4, 4), "k": normal(4, 1), "b": normal(4), "back": [-1, 4, 4]}
    trace = rewritten(parse("(float[N,4,4] x) => (float[N,4,4] y)", body, two=[2], **constants), {"x": normal(3, 4, 4)})
    assert [node.op_type for node in trace.model.graph] == expected


def test_a_zero_that_copies_the_first_reshape_is_not_misread():
    body = "f = Reshape(x, fold) y = Reshape(f, split)"
    model = parse("(float[N,T,6] x) => (float[?,2,3] y)", body, fold=[-1, 6], split=[0, 2, 3])
    rewritten(model, {"x": normal(2, 5, 6)})


@pytest.mark.parametrize("shape", [[1, 24], [4, 6]])
@pytest.mark.parametrize(("scale", "zero", "stays"), [(0.02, 0, False), (0.3, 0, True), (0.02, 100, True)])
def test_a_reshape_that_requantizes_stays(shape, scale, zero, stays):
    body = """q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) r = Reshape(d, shape)
              p = QuantizeLinear(r, t, u) e = DequantizeLinear(p, t, u) y = Reshape(e, last)"""
    constants = {"s": 0.02, "z": np.int8(0), "t": scale, "u": np.int8(zero), "shape": shape, "last": [24]}
    trace = rewritten(parse("(float[1,24] x) => (float[24] y)", body, **constants))
    assert ("r" in trace.model.layers) == stays
    assert ("quantized differently" in refusal(trace, "remove_reshapes")) == stays
