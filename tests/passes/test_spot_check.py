import pytest

import workbench as wb
from tests import nets
from workbench.passes import Pass, pipeline


def test_quantizing_warns_of_a_pass_that_changed_the_model(monkeypatch):
    def drop_relu(rewriter):
        relu = next(rewriter.nodes("Relu"))
        rewriter.rewrote(relu, "removed")
        rewriter.bypass(relu, relu.inputs[0])

    monkeypatch.setattr(pipeline, "PASSES", (*pipeline.PASSES, Pass("drop_relu", drop_relu)))
    bench = wb.load(nets.small_cnn(), nets.samples(3, 8, 8))
    with pytest.warns(wb.AccuracyWarning, match="'drop_relu' changed the numbers"):
        bench.quantize()
