import numpy as np
import onnx
import pytest

from tests.nets import samples, small_cnn
from workbench.cli import main

QUANTIZE = ["quantize", "~model.onnx", "--data", "data.npz:x", "-o"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_cnn(), "~model.onnx", save_as_external_data=True, location="weights.data")
    np.savez("data.npz", x=samples(3, 8, 8))
    return tmp_path


def test_a_name_may_start_with_a_tilde(folder):
    assert main([*QUANTIZE, "~out.onnx"]) == 0
    onnx.checker.check_model(folder / "~out.onnx")


@pytest.mark.parametrize("output", ["~model.onnx", "weights.data", "data.npz", "", "new/", "model.tflite"])
def test_an_output_that_would_lose_or_misname_a_file_is_refused(folder, output):
    before = {file: file.read_bytes() for file in folder.iterdir()}
    assert main([*QUANTIZE, output]) == 2
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_model_that_needs_more_sram_than_it_is_given_is_warned_of(folder, capsys):
    assert main(["compile", *QUANTIZE[1:], "npu", "--target", "ethos-u55-128", "--arena-cache-size", "256"]) == 0
    assert "over the arena_cache_size of 256" in capsys.readouterr().err
