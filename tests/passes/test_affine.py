import numpy as np
import pytest

from tests.passes.graphs import norm_constants, normal, ops, parse, refusal, rewritten

IMAGE = "(float[N,4,6,6] x) => (float[?,?,?,?] y)"
NORM = "y = BatchNormalization(c, g, b, m, v)"


@pytest.mark.parametrize(
    ("layer", "weight"),
    [
        ("Conv(x, w)", (6, 4, 3, 3)),
        ("Conv<group=2>(x, w, bias)", (6, 2, 3, 3)),
        ("ConvTranspose(x, w)", (4, 6, 2, 2)),
        ("ConvTranspose<group=2, strides=[2,2]>(x, w, bias)", (4, 3, 2, 2)),
    ],
)
def test_a_chain_of_norms_and_constants_folds_into_one_layer(layer, weight):
    body = f"c = {layer} a = Sub(k, c) n = BatchNormalization(a, g, b, m, v) d = Div(n, k) y = Mul(half, d)"
    model = parse(IMAGE, body, w=normal(*weight), bias=normal(6), k=normal(6, 1, 1), half=0.5, **norm_constants(6))
    (fused,) = rewritten(model).model.layers.values()
    assert fused.name == "c" and set(fused.aliases) == {"a", "n", "d", "y"}


@pytest.mark.parametrize("bias", [(), (1, 3), (3,), (2, 1), (2, 3)])
@pytest.mark.parametrize("transposed", [0, 1])
def test_gemm_keeps_alpha_beta_and_any_bias(bias, transposed):
    body = f"c = Gemm<alpha=0.5, beta=-2.0, transB={transposed}>(x, w, bias) {NORM}"
    weight = normal(3, 5) if transposed else normal(5, 3)
    model = parse("(float[2,5] x) => (float[2,3] y)", body, w=weight, bias=normal(*bias), **norm_constants(3))
    (gemm,) = rewritten(model).model.graph
    assert not {"alpha", "beta"} & set(gemm.attributes)
    assert gemm.inputs[2].shape == ((2, 3) if bias[:1] == (2,) else (3,))


@pytest.mark.parametrize(("shape", "expected"), [("N,5", {"Gemm": 1}), ("N,7,5", {"MatMul": 1, "Add": 1})])
def test_a_dense_layer_takes_in_its_bias_and_what_follows(shape, expected):
    body = "p = MatMul(x, w) a = Add(k, p) s = Mul(a, k) y = Add(s, k)"
    trace = rewritten(parse(f"(float[{shape}] x) => (float[{shape[:-1]}3] y)", body, w=normal(5, 3), k=normal(1, 3)))
    assert ops(trace) == expected
    assert list(trace.model.layers) == ["p"] and trace.model.layers["p"].bias.shape == (3,)


def test_layers_that_share_a_weight_each_get_their_own():
    body = "c = Conv(x, w) d = Conv(x, w) e = Conv(x, w) s = Mul(c, k) t = Div(d, k) y = Sum(s, t, e)"
    assert ops(rewritten(parse(IMAGE, body, w=normal(3, 4, 1, 1), k=normal(3, 1, 1)))) == {"Conv": 3, "Sum": 1}


@pytest.mark.parametrize(
    ("body", "name", "reason"),
    [
        ("n = BatchNormalization(c, g, b, m, v) y = Add(n, c)", "fold_batch_norm", "is read by 'n' and 'y'"),
        ("r = Relu(c) y = BatchNormalization(r, g, b, m, v)", "fold_batch_norm", "it follows Relu"),
        ("y, p, q = BatchNormalization<training_mode=1>(c, g, b, m, v)", "fold_batch_norm", "training mode"),
        ("y = Mul(c, g)", "fold_scale_and_shift", "shape [6]"),  # 6 wide as well as 6 deep
        ("y = Div(two, c)", "fold_scale_and_shift", "not linear"),
        ("y = Add(c, mask)", "fold_scale_and_shift", "infinity"),
        ("y = Add(c, classes)", "fold_scale_and_shift", "a mask"),
    ],
)
def test_near_matches_are_refused_with_the_reason(body, name, reason):
    constants = {"w": normal(6, 4, 1, 1), "two": 2.0, "mask": -np.inf, **norm_constants(6)}
    constants["classes"] = np.float32([0, 0, -1e9, 0, 0, 0]).reshape(6, 1, 1)
    trace = rewritten(parse(IMAGE, f"c = Conv(x, w) {body}", **constants))
    assert reason in refusal(trace, name) and not trace[name].rewrites


def test_a_graph_output_between_the_two_keeps_its_value():
    signature = "(float[1,4,6,6] x) => (float[1,6,6,6] c, float[1,6,6,6] y)"
    trace = rewritten(parse(signature, f"c = Conv(x, w) {NORM}", w=normal(6, 4, 1, 1), **norm_constants(6)))
    assert "also an output" in refusal(trace, "fold_batch_norm")


def test_a_norm_over_tokens_is_not_folded_into_the_features():
    model = parse(
        "(float[1,3,5] x) => (float[1,3,3] y)", f"c = MatMul(x, w) {NORM}", w=normal(5, 3), **norm_constants(3)
    )
    assert "last axis" in refusal(rewritten(model), "fold_batch_norm")


def test_quantized_weights_stay():
    body = f"w = DequantizeLinear(q, s) c = Conv(x, w) {NORM}"
    model = parse(IMAGE, body, q=np.ones((6, 4, 1, 1), np.int8), s=0.1, **norm_constants(6))
    assert "already quantized" in refusal(rewritten(model), "fold_batch_norm")
