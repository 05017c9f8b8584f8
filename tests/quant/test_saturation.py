"""int8 weights on x86 without VNNI: the warning, and the ways out, in a session with no options at all."""

import html
import re
import warnings

import numpy as np
import onnxruntime as ort
import pytest

import workbench as wb
from tests.nets import Net, decibels, run, samples, small_cnn
from workbench.quant import saturation

X = samples(3, 8, 8)


def bright_filter(group):
    """Every weight is the largest, and most inputs are near the top of their range."""
    net = Net()
    conv = net.op("Conv", net.input(["N", 16, 6, 6]), np.ones((16, 16 // group, 3, 3)), name="conv", group=group)
    return net.model(conv), 1 - np.abs(samples(16, 6, 6)) / 8


def with_weights(**scheme):
    return wb.Recipe().quantize(weights=wb.Scheme(**scheme))


def saved_with_warning(bench, path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        bench.quantize().save(path)
    return any(each.category is wb.AccuracyWarning and "x64quantprecision" in str(each.message) for each in caught)


@pytest.fixture
def without_vnni(monkeypatch):
    monkeypatch.setattr(saturation, "kernels_saturate", lambda: True)


@pytest.mark.parametrize("group", [1, 2, 16])
@pytest.mark.parametrize("recipe", [wb.Recipe(), with_weights(signed=False), with_weights(bits=7)], ids=repr)
def test_saving_warns_exactly_if_this_processor_gets_the_model_wrong(recipe, group, tmp_path):
    model, x = bright_filter(group)
    warned = saved_with_warning(wb.load(model, x, recipe=recipe), tmp_path / "model.onnx")
    (y,) = ort.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x})
    assert warned == (decibels(run(model, x)[0], y) < 30)


@pytest.mark.usefixtures("without_vnni")
@pytest.mark.parametrize(
    ("options", "warned"),
    [
        ({}, True),
        ({"recipe": with_weights(signed=False)}, False),
        ({"recipe": with_weights(bits=7)}, False),
        ({"recipe": wb.Recipe().quantize(activations=False)}, False),
        ({"recipe": wb.Recipe().quantize(activations=wb.Scheme(bits=16))}, False),
        ({"target": "tensorrt"}, False),
    ],
)
def test_only_uint8_by_int8_products_are_warned_of(options, warned, tmp_path):
    assert saved_with_warning(wb.load(small_cnn(), X, **options), tmp_path / "model.onnx") == warned


@pytest.mark.usefixtures("without_vnni")
@pytest.mark.parametrize("recipe", [wb.Recipe(), wb.Recipe().skip("conv2")], ids=repr)
def test_the_line_in_the_report_ends_the_warning_and_keeps_the_numbers(recipe, tmp_path):
    bench = wb.load(small_cnn(), X, recipe=recipe, threads=1)
    before, integer = bench.quantize().run(X), bench.layers()["integer_kernel"]
    text = html.unescape(bench.report(tmp_path / "report.html").read_text(encoding="utf-8"))
    exec(re.search(r"<pre>(bench.recipe = [^<]+signed=False[^<]+)</pre>", text)[1], {"bench": bench, "wb": wb})
    assert not saved_with_warning(bench, tmp_path / "model.onnx")
    assert bench.layers()["integer_kernel"].equals(integer)
    (after,) = ort.InferenceSession(tmp_path / "model.onnx").run(None, {"x": X})
    assert decibels(before, after) > 60
