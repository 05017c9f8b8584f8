import math

import numpy as np
import pytest
from scipy.special import erfc

from tests.passes.graphs import normal, ops, parse, refusal, rewritten, run
from workbench.passes import prepare

TOKENS = "(float[N,3,8] x) => (float[?,?,?] y)"
CONSTANTS = {
    "zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "six": 6.0, "sixth": 1 / 6, "eps": 1e-3,
    "root2": math.sqrt(2), "inverse": math.sqrt(0.5), "cubic": 0.044715, "root": math.sqrt(2 / math.pi),
    "last": [-1], "middle": [1], "both": [1, 2], "g": normal(8), "b": normal(1, 1, 8), "table": normal(3, 8),
    "column": normal(3, 1),
}  # fmt: skip
CENTRED = "m = ReduceMean(x, {0}) d = Sub(x, m) q = {1} v = ReduceMean(q, {0}) e = Add(v, eps) s = Sqrt(e)".format
GATE = "a = Add(x, three) c = Clip(a, zero, six)"


def recognised(body, signature=TOKENS):
    return rewritten(parse(signature, body, **CONSTANTS), {"x": 3 * normal(2, 3, 8)})


@pytest.mark.parametrize(
    ("op", "body"),
    [
        ("Gelu", "d = Div(x, root2) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)"),
        ("Gelu", "h = Mul(half, x) d = Mul(inverse, x) e = Erf(d) a = Add(one, e) y = Mul(h, a)"),
        ("Gelu", "n = Neg(x) d = Mul(n, inverse) e = Erf(d) a = Sub(one, e) h = Div(a, two) y = Mul(h, x)"),
        (
            "Gelu",
            "p = Pow(x, three) c = Mul(p, cubic) s = Add(x, c) r = Mul(root, s) "
            "t = Tanh(r) a = Add(t, one) h = Mul(x, half) y = Mul(h, a)",
        ),
        ("LayerNormalization", CENTRED("last", "Pow(d, two)") + " n = Div(d, s) k = Mul(n, g) y = Add(k, b)"),
        ("LayerNormalization", CENTRED("both", "Mul(d, d)") + " n = Div(d, s) y = Mul(table, n)"),
        ("LayerNormalization", CENTRED("last", "Mul(d, d)") + " y = Div(d, s)"),
        (
            "LayerNormalization",
            CENTRED("last", "Mul(d, d)")
            + " r = Reciprocal(s) i = Mul(r, g) k = Mul(x, i) n = Neg(m) o = Mul(n, i) t = Add(o, b) y = Add(k, t)",
        ),
        (
            "LayerNormalization",
            "m = ReduceMean(x, last) q = Mul(x, x) v = ReduceMean(q, last) n = ReduceMean(x, last) "
            "p = Mul(n, n) d = Sub(v, p) c = Max(d, zero) e = Add(c, eps) s = Sqrt(e) k = Sub(x, m) y = Div(k, s)",
        ),
        ("HardSwish", f"{GATE} m = Mul(x, c) y = Div(m, six)"),
        ("HardSwish", f"{GATE} m = Div(c, six) y = Mul(m, x)"),
        ("HardSwish", f"{GATE} m = Mul(sixth, c) y = Mul(x, m)"),
        ("HardSwish", f"{GATE} m = Mul(c, x) y = Mul(m, sixth)"),
        ("HardSwish", "h = HardSigmoid<alpha=0.16666667, beta=0.5>(x) y = Mul(x, h)"),
        ("HardSwish", "h = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, h)"),
    ],
)
def test_each_spelling_becomes_one_op(op, body):
    trace = recognised(body)
    assert ops(trace) == {op: 1}
    (layer,) = trace.model.layers.values()
    assert {layer.name, *layer.aliases} == set(trace.source.layers)


@pytest.mark.parametrize("addend", ["x", "table"])
def test_a_residual_or_a_position_table_is_not_taken_for_the_bias(addend):
    body = CENTRED("last", "Mul(d, d)") + f" n = Div(d, s) k = Mul(n, g) y = Add(k, {addend})"
    assert ops(recognised(body)) == {"LayerNormalization": 1, "Add": 1}


@pytest.mark.parametrize(
    ("name", "body", "reason"),
    [
        ("gelu", "d = Div(x, two) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)", "other constants"),
        (
            "gelu",
            "d = Div(x, root2) e = Erf(d) a = Add(e, one) m = Mul(x, a) g1 = Mul(m, half) y = Max(g1, e)",
            "'e' is also used",
        ),
        ("layer_norm", CENTRED("middle", "Mul(d, d)") + " y = Div(d, s)", "the axes [1]"),
        ("hard_swish", "a = Add(x, two) c = Clip(a, zero, six) m = Div(c, six) y = Mul(m, x)", "bias is not 3"),
        ("hard_swish", "a = Add(x, two) c = Clip(a, zero, six) m = Mul(c, x) y = Div(m, six)", "bias is not 3"),
        ("hard_swish", "h = HardSigmoid(x) y = Mul(x, h)", "alpha is not 0.166667"),
    ],
)
def test_near_matches_are_refused_with_the_reason(name, body, reason):
    trace = recognised(body)
    assert reason in refusal(trace, f"recognise_{name}") and not trace[f"recognise_{name}"].rewrites


def test_the_norm_of_keras_3_is_found_in_front_of_its_transpose():
    body = """m = ReduceMean(x, middle) d = Sub(x, m) q = Mul(d, d) v = ReduceMean(q, middle) z = ReduceMean(d, middle)
              p = Mul(z, z) u = Sub(v, p) c = Max(u, zero) e = Add(c, eps) s = Sqrt(e) r = Reciprocal(s)
              i = Mul(r, column) k = Mul(d, i) n = Add(k, column) y = Transpose<perm=[0,2,1]>(n)"""
    assert [node.op_type for node in recognised(body).model.graph] == ["Transpose", "LayerNormalization"]


def test_the_erfc_that_tf2onnx_leaves_becomes_a_gelu_that_runs():
    body = "h = Mul(half, x) n = Neg(x) d = Mul(n, inverse) e = Erfc(d) y = Mul(h, e)"
    x = 3 * normal(1, 3, 8)
    (y,) = run((trace := prepare(parse(TOKENS, body, 18, **CONSTANTS))).model, {"x": x})
    assert ops(trace) == {"Gelu": 1}
    np.testing.assert_allclose(y, 0.5 * x * erfc(-x / math.sqrt(2)), atol=1e-5)


def test_the_fused_op_takes_the_name_of_its_module():
    body = '["/act/HardSigmoid"] h = HardSigmoid<alpha=0.16666667, beta=0.5>(x) ["/act/Mul"] y = Mul(x, h)'
    assert list(recognised(body).model.layers) == ["act"]
