import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.nets import decibels, run, samples, small_cnn
from workbench import demo
from workbench.cli import main

X = samples(3, 8, 8)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_cnn(), "my net.onnx")
    np.save("data.npy", X)
    np.save("nhwc.npy", X.transpose(0, 2, 3, 1))
    wb.Recipe().skip("conv1").save("recipe.json")
    return tmp_path


def test_quantize_with_a_recipe_and_a_skip(folder, capsys):
    arguments = ["my net.onnx", "--data", "data.npy", "-o", "out/ü.onnx", "--recipe", "recipe.json", "--skip", "f?"]
    assert main(["quantize", *arguments]) == 0
    assert "1 of 3 weighted layers" in capsys.readouterr().out
    assert decibels(run(small_cnn(), X)[0], run(folder / "out/ü.onnx", X)[0]) > 25


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.onnx"], "missing.onnx"),
        (["recipe.json"], "not an ONNX model"),
        (["my net.onnx", "--data", "nhwc.npy"], "channels-last"),
        (["my net.onnx", "--skip", "conv3"], "Did you mean"),
        (["my net.onnx", "--recipe", "data.npy"], "recipe data.npy"),
        (["my net.onnx", "--target", "trt"], "no target 'trt'"),
        (["my net.onnx", "-o", "my net.onnx"], "also an input"),
        (["my net.onnx", "-o", "data.npy/out.onnx"], "Can't write"),
    ],
)
def test_a_mistake_exits_with_2_and_one_message_and_writes_nothing(folder, arguments, message, capsys):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert main(["quantize", "--data", "data.npy", "-o", "out.onnx", *arguments]) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_report_needs_no_data(folder):
    assert main(["report", "my net.onnx", "-o", "report.html"]) == 0
    assert "conv2" in (folder / "report.html").read_text(encoding="utf-8")


def test_the_demo_prints_the_accuracy_of_the_file_it_writes(tmp_path):
    code = "import sys, workbench.cli as c; c.main(['demo']); assert not {'torch', 'tensorflow'} & set(sys.modules)"
    printed = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    with np.load(demo.SAMPLES) as data:
        correct = run(tmp_path / "demo-output/model.int8.onnx", data["inputs"])[0].argmax(1) == data["labels"]
    assert float(re.search(r"int8 +accuracy ([\d.]+)%", printed)[1]) == pytest.approx(100 * correct.mean(), abs=0.051)
    assert correct.mean() >= 0.88
    assert (tmp_path / "demo-output/report.html").stat().st_size > 100_000
