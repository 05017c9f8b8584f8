import numpy as np
import pytest

from tests.passes.graphs import assert_same_outputs, normal, ops, parse, refusal, rewritten
from workbench.passes import prepare


def test_constants_fold_as_the_runtime_computes_them():
    body = "a = Constant<value_ints=[-7, 7]>() q = Div(a, two) f = Cast<to=1>(q) y = Add(x, f)"
    trace = rewritten(parse("(float[2] x) => (float[2] y)", body, two=2))
    assert ops(trace) == {"Add": 1} and trace.model.values["f"].const_value.numpy().tolist() == [-3, 3]


def test_a_constant_cast_like_an_input_is_a_constant():
    assert ops(rewritten(parse("(float[2] x) => (float[2] y)", "k = CastLike(two, x) y = Mul(x, k)", two=2))) == {
        "Mul": 1
    }


def test_constant_and_repeated_outputs_keep_their_names():
    signature = "(float[2] x) => (float[2] k, float[2] same, float[2] r, float[2] again)"
    model = parse(signature, "k = Neg(w) same = Identity(x) r = Relu(x) again = Dropout(r)", w=normal(2))
    assert [value.name for value in rewritten(model).model.outputs] == ["k", "same", "r", "again"]


def test_qdq_random_and_growing_ops_are_not_folded():
    body = """q = QuantizeLinear(w, s) d = DequantizeLinear(q, s) r = RandomNormalLike(w) big = Expand(w, shape)
              y = Sum(x, d, r, big)"""
    trace = prepare(parse("(float[2] x) => (float[?,2] y)", body, w=normal(2), s=0.1, shape=[10**6, 2]), verify=True)
    assert sum(ops(trace).values()) == 5 and "2,000,000" in refusal(trace, "fold_constants")


def test_a_weight_that_is_transposed_twice_is_stored_once():
    body = "a = Transpose(w) b = Transpose(w) h = MatMul(x, a) y = MatMul(h, b)"
    assert len(rewritten(parse("(float[1,3] x) => (float[1,3] y)", body, w=normal(3, 3))).model.graph.initializers) == 1


@pytest.mark.parametrize(("picks", "left"), [([0, 1], 0), ([0, 2], 1), ([2, 0], 1), ([1, 0], 1)])
def test_dynamic_sizes_stay_dynamic(picks, left):
    body = "s = Shape(x) p = Gather(s, picks) t = Concat<axis=0>(p, rest) y = Reshape(x, t)"
    model = parse("(float[N,4,T,6] x) => (float[?,?,?] y)", body, picks=picks, rest=[-1])
    trace = rewritten(model)
    assert ops(trace)["Shape"] == left
    assert_same_outputs(model, trace.model, {"x": normal(3, 4, 5, 6)})


def test_one_name_on_two_axes_does_not_make_them_equal():
    body = "s = Shape(x) t = Gather(s, swap) y = Reshape(x, t)"
    rewritten(parse("(float[any,any] x) => (float[?,?] y)", body, swap=[1, 0]), {"x": normal(2, 3)})


def test_an_if_on_a_static_size_becomes_its_branch():
    body = """s = Shape<start=1>(x) go = Equal(s, one)
              y = If<then_branch = t () => (float[N] a) { k = Constant<value_ints=[1]>() a = Squeeze(x, k) },
                     else_branch = e () => (float[N] b) { b = ReduceSum<keepdims=0>(x, one) }>(go)"""
    assert ops(rewritten(parse("(float[N,1] x) => (float[N] y)", body, one=[1]))) == {"Squeeze": 1}


def test_a_loop_keeps_its_state_and_constant_results():
    body = """y, all = Loop<body = b (int64 i, bool go, float[2] s) => (bool on, float[2] next, float[2] k) {
                  on = Identity(go) k = Neg(w) t = Add(s, k) next = Identity(t) unused = Relu(x) }>(three, yes, x)"""
    model = parse("(float[2] x) => (float[2] y, float[3,2] all)", body, three=3, yes=True, w=normal(2))
    assert ops(rewritten(model)) == {"Loop": 1, "Add": 1, "Identity": 2}


def test_dead_code_goes_with_what_only_its_subgraphs_read():
    body = """r = Relu(x) y = Neg(x) dead = If<then_branch = t () => (float[2] a) { a = Add(r, w) },
                                               else_branch = e () => (float[2] b) { b = Abs(r) }>(go)"""
    trace = rewritten(parse("(float[2] x, bool go) => (float[2] y)", body, w=normal(2)))
    assert ops(trace) == {"Neg": 1} and not trace.model.graph.initializers


def test_dropout_in_training_mode_stays():
    model = parse("(float[2] x) => (float[2] y)", "y = Dropout(x, ratio, on)", ratio=0.5, on=np.array(True))
    assert "training mode" in refusal(prepare(model), "remove_identities")
