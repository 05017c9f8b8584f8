import warnings

import numpy as np
import pytest

import workbench as wb
from tests.nets import Net, decibels, run, samples, small_cnn
from workbench.runtime.compare import Sqnr

X = samples(3, 8, 8, count=100)
COARSE = wb.Recipe().quantize("conv2", weights=wb.Scheme(bits=4))


def test_figures_match_those_worked_out_from_the_saved_model():
    bench = wb.load(small_cnn(), X, recipe=COARSE)
    wanted, got = run(small_cnn(), X)[0], run(bench.quantize().to_proto(), X)[0]
    labels = np.where(np.arange(100) < 80, wanted.argmax(1), wanted.argmin(1))
    result = bench.evaluate(X, labels=labels)
    assert (result.float_score, result.score) == (0.8, np.mean(got.argmax(1) == labels))
    assert result.agreement == np.mean(got.argmax(1) == wanted.argmax(1)) < 1
    assert result.sqnr_db == pytest.approx(decibels(wanted, got, centred=True), abs=1e-3)
    assert bench.evaluate().sqnr_db == pytest.approx(result.sqnr_db) and bench.evaluate().score is None
    assert bench.evaluate(X, labels=np.eye(10)[labels]).score == result.score
    assert bench.evaluate(zip(X, labels, strict=True)).score == result.score


def test_a_metric_gets_all_outputs_and_labels():
    bench, wanted = wb.load(small_cnn(), X), run(small_cnn(), X)[0]
    result = bench.evaluate(X, labels=wanted, metric=lambda outputs, labels: np.abs(outputs - labels).max())
    assert result.float_score < 1e-4 < result.score
    with pytest.raises(wb.WorkbenchError, match="metric="):
        bench.evaluate(X, labels=wanted)
    with pytest.raises(wb.WorkbenchError, match="99 labels for 100 samples"):
        bench.evaluate(X, labels=np.zeros(99))


def test_the_worst_output_counts():
    net = Net()
    x = net.input(["N", 8])
    model = net.model(net.dense(x, 8, 8, "fine"), net.dense(x, 8, 8, "coarse"))
    bench = wb.load(model, samples(8), recipe=wb.Recipe().quantize("coarse", weights=wb.Scheme(bits=4)))
    result = bench.evaluate()
    assert result.sqnr_db == result.output_sqnr_db["coarse"] < result.output_sqnr_db["fine"] - 10
    assert set(bench.quantize().run(samples(8))) == {"fine", "coarse"}


def test_local_error_stays_at_its_layer_while_accumulated_error_travels():
    base, coarse = (wb.load(small_cnn(), X[:32], recipe=recipe).evaluate() for recipe in (wb.Recipe(), COARSE))
    loss = base.layers.drop(columns="op") - coarse.layers.drop(columns="op")
    assert loss.loc["conv2", "local_sqnr_db"] > 10
    assert loss.loc[["conv1", "add", "fc"], "local_sqnr_db"].abs().max() < 1e-6
    assert loss.loc["conv1", "accumulated_sqnr_db"] == 0 and loss.loc["fc", "accumulated_sqnr_db"] > 5
    assert coarse.layers.loc["fc", "accumulated_sqnr_db"] == pytest.approx(coarse.sqnr_db, abs=0.3)
    assert base.layers.loc["conv1", "local_sqnr_db"] == pytest.approx(base.layers.loc["conv1", "accumulated_sqnr_db"])


def test_a_layer_that_only_moves_integers_has_no_error_of_its_own():
    local = wb.load(small_cnn(), X[:32]).evaluate().layers["local_sqnr_db"]
    assert local[["pool", "flatten"]].isna().all() and local[["conv1", "add", "fc"]].notna().all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"labels": np.arange(1, 11)}, "1 to 10, but the model's classes are 0 to 9"),
        ({"metric": "accuracy"}, "takes a function"),
        ({"metric": lambda outputs, _: outputs}, "one number"),
    ],
)
def test_a_score_that_would_mean_nothing_is_refused(options, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.load(small_cnn(), X[:8]).evaluate(X[:10], **options)


@pytest.mark.parametrize("data", [np.zeros((1, 3, 8, 8)), np.repeat(X[:1], 8, 0)], ids=["zeros", "repeats"])
def test_calibrating_on_samples_that_are_all_alike_warns(data):
    with pytest.warns(wb.AccuracyWarning, match="all alike"):
        wb.load(small_cnn(), data).quantize()


def test_quantize_warns_and_names_the_layer_only_when_it_is_badly_off():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        wb.load(small_cnn(), X).quantize()
    with pytest.warns(wb.AccuracyWarning, match="Layer 'conv2' loses the most"):
        wb.load(small_cnn(), X, recipe=wb.Recipe().quantize("conv2", range=(0, 0.01))).quantize()


def test_sqnr_is_centred_on_the_overall_mean_for_one_sample_or_ragged_shapes():
    first, second = np.array([[1.0, 3.0]]), np.array([[2.0, 0.0, 4.0]])
    assert Sqnr().add(first, first + 0.1).centred == pytest.approx(10 * np.log10(2 / 0.02))
    assert Sqnr().add(first, first + 0.1).add(second, second).centred == pytest.approx(10 * np.log10(10 / 0.02))


def test_a_nan_result_is_infinitely_bad_and_a_kept_mask_is_no_error():
    reference = np.array([[1.0, -np.inf], [2.0, -np.inf]])
    assert Sqnr().add(reference, reference).plain == np.inf
    assert Sqnr().add(reference, reference * np.nan).plain == -np.inf
