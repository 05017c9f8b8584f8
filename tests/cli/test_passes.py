import json
import shutil

import onnx

from workbench import demo
from workbench.cli import main


def test_the_rewritten_model_and_its_trace_are_written(tmp_path, capsys):
    assert main(["passes", str(demo.MODEL), "-o", str(tmp_path / "out.onnx"), "--json"]) == 0
    steps = {step["name"]: step for step in json.loads(capsys.readouterr().out)["passes"]}
    assert len(steps["fold_pad"]["rewrites"]) == 1 and 0 < steps["fold_batch_norm"]["difference"] < 1e-4
    assert not {"Pad", "BatchNormalization"} & {node.op_type for node in onnx.load(tmp_path / "out.onnx").graph.node}


def test_each_rewrite_is_told(capsys):
    assert main(["passes", str(demo.MODEL)]) == 0
    assert "'down.conv': folded Pad 'down.pad'" in capsys.readouterr().out


def test_the_source_is_not_overwritten(tmp_path, capsys):
    path = str(shutil.copy(demo.MODEL, tmp_path))
    assert main(["passes", path, "-o", path]) == 2
    assert "also an input" in capsys.readouterr().err
