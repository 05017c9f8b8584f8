from tests.passes.graphs import normal, parse
from workbench.graph.diff import diff


def model(body, seed=0):
    return parse("(float[1,2,4,4] x) => (y)", body, w=normal(2, 2, 3, 3, seed=seed))


def test_equal_models_do_not_differ_whatever_their_nodes_are_called():
    found = diff(model("a = Conv(x, w) b = Relu(a) y = Add(a, b)"), model("c = Conv(x, w) d = Relu(c) y = Add(c, d)"))
    assert not found and found.renamed == {"c": "a", "d": "b"}


def test_removed_added_and_changed_nodes_are_told_apart():
    before = model("n = Neg(x) c = Conv(n, w) y = Relu(c)")
    found = diff(before, model("c = Conv<strides=[1,1]>(x, w) t = Tanh(c) y = Relu(t)", seed=1))
    assert (found.removed, found.added) == (("n",), ("t",))
    assert found.changed == {"c": ("strides: unset → [1, 1]", "input 1: new values in float[2, 2, 3, 3]")}
    assert "- n\n+ t\n~ c: strides" in repr(found)


def test_swapped_operands_and_a_new_op_are_changes():
    found = diff(model("a = Relu(x) y = Sub(a, x)"), model("a = Abs(x) y = Sub(x, a)"))
    assert found.changed == {"a": ("Relu → Abs",), "y": ("input 0: 'a' → 'x'", "input 1: 'x' → 'a'")}
