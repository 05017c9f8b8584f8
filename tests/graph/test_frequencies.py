import pytest

from tests.passes.graphs import norm_constants, normal, parse
from workbench.graph.frequencies import op_frequencies

FUNCTION = """<domain: "local", opset_import: ["": 21]>
Unit (x, w, extra) => (y, other) { y = Conv(x, w) unused = Relu(y) other = Neg(extra) }"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Conv(x, w)", {"Conv": 1}),
        ("a = Conv(x, w) b = Conv(a, w) y = Add(a, b)", {"Conv": 2, "Add": 1}),
        ("a = Conv(x, w) y = com.microsoft.FusedConv(a, w, , a)", {"Conv": 2, "Add": 1}),
        ('y = com.microsoft.FusedConv<activation="Relu">(x, w)', {"Conv": 1, "Relu": 1}),
        ("k = Constant<value_float=2.0>() dead = Relu(x) y = Mul(x, k)", {"Mul": 1}),
        ("e = Exp(x) a, b = local.Unit(x, w, e) y, c = local.Unit(a, w, e)", {"Conv": 2}),
        ("e = Exp(x) a, y = local.Unit(x, w, e)", {"Exp": 1, "Neg": 1}),
        (
            """r = Relu(x) e = Exp(x)
               y = If<then_branch = t () => (a) { a = Conv(r, w) dead = Neg(e) },
                      else_branch = f () => (b) { b = Abs(x) }>(go)""",
            {"Relu": 1, "If": 1, "Conv": 1, "Abs": 1},
        ),
    ],
)
def test_what_the_outputs_depend_on_is_counted(body, expected):
    model = parse("(float[1,2,3,3] x, bool go) => (y)", body, 21, FUNCTION, w=normal(2, 2, 1, 1))
    assert op_frequencies(model) == expected


def test_a_pre_activation_resnet18():
    lines = []

    def add(text):
        lines.append(f"v{len(lines)} = {text}")
        return f"v{len(lines) - 1}"

    def activated(x):
        return add(f"Relu({add(f'BatchNormalization({x}, g, b, m, v)')})")

    x = activated(add(f"Conv({add('BatchNormalization(x, g, b, m, v)')}, w)"))
    x = add(f"MaxPool<kernel_shape=[2,2]>({x})")
    for block in range(8):
        first = activated(x)
        main = add(f"Conv({activated(add(f'Conv({first}, w)'))}, w)")
        x = add(f"Add({main}, {add(f'Conv({first}, w)') if block % 2 == 0 else x})")
    x = add(f"Flatten({add(f'GlobalAveragePool({activated(x)})')})")
    lines.append(f"p = MatMul({x}, d) s = Add(p, b) y = Softmax(s)")
    model = parse(
        "(float[1,2,4,4] x) => (y)", "\n".join(lines), w=normal(2, 2, 1, 1), d=normal(2, 2), **norm_constants(2)
    )
    assert op_frequencies(model) == {
        "BatchNormalization": 19, "Conv": 21, "Relu": 18, "MaxPool": 1, "GlobalAveragePool": 1, "Flatten": 1,
        "MatMul": 1, "Add": 9, "Softmax": 1,
    }  # fmt: skip
