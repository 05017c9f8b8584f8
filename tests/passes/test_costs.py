import pandas as pd
import pytest

import workbench as wb
from tests.passes.graphs import normal, parse
from workbench.passes.costs import by_op, node_costs


@pytest.mark.parametrize(
    ("shape", "body", "weight", "macs"),
    [
        ("N,4,6,6", "y = Conv<group=2>(x, w)", (8, 2, 3, 3), 8 * 4 * 4 * 2 * 9),
        ("N,4,6,6", "y = ConvTranspose<strides=[2,2]>(x, w)", (4, 3, 2, 2), 4 * 6 * 6 * 3 * 4),
        ("N,7,5", "y = MatMul(x, w)", (5, 3), 7 * 5 * 3),
        ("N,7,5", "f = Flatten<axis=2>(x) y = Gemm<transB=1>(f, w)", (3, 5), 7 * 5 * 3),
        ("N,7,5", 'y = Einsum<equation="...i,io->...o">(x, w)', (5, 3), 7 * 5 * 3),
        ("7,1,2", "y = LSTM<hidden_size=2>(x, w, w)", (1, 8, 2), 7 * 2 * 16),
    ],
)
def test_macs_are_per_sample(shape, body, weight, macs):
    costs = node_costs(parse(f"(float[{shape}] x) => (y)", body, w=normal(*weight)))
    assert costs["macs"].sum() == macs and costs["parameters"].sum() == normal(*weight).size


def test_macs_on_a_dynamic_size_need_that_size():
    model = parse("(float[N,T,5] x) => (y)", "y = MatMul(x, w)", w=normal(5, 3))
    assert by_op({"source": node_costs(model)}).loc["MatMul", ("source", "macs")] is pd.NA
    assert node_costs(model, {"x": (4, 7, 5)})["macs"].sum() == 7 * 5 * 3


def test_the_table_follows_the_model_through_its_stages():
    bench = wb.load_demo()
    table = bench.ops()
    assert table["source"]["count"].loc[lambda counts: counts > 0].to_dict() == wb.op_frequencies(bench.source)
    assert table.loc["BatchNormalization", ("rewritten", "count")] == 0
    assert table.loc["QuantizeLinear", ("quantized", "count")] > 0
    assert table.xs("macs", axis=1, level="measure").sum().nunique() == 1
    assert table["quantized"]["parameters"].sum() == table["rewritten"]["parameters"].sum()
