import json
from collections import Counter

import onnx

from workbench import demo
from workbench.cli import main


def test_json_is_one_object_of_counts(capsys):
    assert main(["ops", str(demo.MODEL), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == Counter(node.op_type for node in onnx.load(demo.MODEL).graph.node)


def test_the_table_ends_with_the_totals(capsys):
    assert main(["ops", str(demo.MODEL)]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split()[:2] == ["total", str(len(onnx.load(demo.MODEL).graph.node))]
