"""The default recipe on real models, against ONNX Runtime's MinMax quantizer as `corpus/BASELINES.md` records it."""

import pytest

import workbench as wb
from tests import corpus
from tests.nets import decibels, run

PEER_SQNR = {"resnet8": 20.9, "dscnn": 26.9, "vww": 21.2, "autoencoder": 4.5, "resnet18": 16.4, "distilbert": 9.8}
BEST_PEER_SQNR = {"resnet8": 21.9, "dscnn": 29.3, "vww": 21.8, "autoencoder": 6.7, "resnet18": 16.8}


@pytest.mark.parametrize("name", PEER_SQNR)
def test_the_defaults_keep_the_accuracy(name, tmp_path):
    model = corpus.model(name)
    bench = wb.load(model.path, model.calibration)
    path = bench.quantize().save(tmp_path / "model.onnx")
    wanted, got = run(model.path, model.inputs)[0], run(path, model.inputs)[0]
    assert decibels(wanted, got, centred=True) >= max(PEER_SQNR[name], BEST_PEER_SQNR.get(name, 0) - 0.5)
    if model.labels is not None:
        drop = (wanted.argmax(1) == model.labels).mean() - (got.argmax(1) == model.labels).mean()
        assert drop <= (0.015 if name == "distilbert" else 0.01)
    weighted = bench.layers().loc[[name for name, layer in bench.model.layers.items() if layer.weight is not None]]
    assert weighted["integer_kernel"].mean() >= 0.9
