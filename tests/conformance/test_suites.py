"""The built-in suites: `depthwise` whole, and a seeded sample of the others."""

import json
from collections import Counter
from dataclasses import replace

import pytest

from tests.npu.files import op_names
from workbench import conformance
from workbench.cli import main
from workbench.conformance.suite import expand

OTHERS = [name for name in conformance.SUITES if not name.startswith("depthwise")]


def test_depthwise_passes_whole(capsys):
    pytest.importorskip("tf2onnx")
    status = main(["conformance", "depthwise", "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert summary["failures"] == []
    assert [summary[key] for key in ("cases", "passed", "expected_failures", "failed")] == [439, 435, 4, 0]
    assert status == 0


def test_depthwise_has_its_five_grids():
    suite = conformance.SUITES["depthwise"]
    assert [len(replace(suite, grids=grid)) for grid in suite.grids] == [288, 4, 144, 1, 2]
    assert Counter(case["mode"] for case in expand(suite)) == {"float": 292, "int8": 145, "16x8": 2}


def test_dilation_is_really_applied_and_an_empty_output_is_refused():
    pytest.importorskip("tf2onnx")
    results = conformance.run("depthwise-dilated", sample=70)
    assert results.summary["failures"] == []
    ran = [case for case in results.cases if case.status == "passed"]
    for case in ran:
        (conv,) = (node for node in case.record.model.graph if node.op_type == "Conv")
        assert tuple(conv.attributes["dilations"].value) == case.parameters["dilation"]
    assert {(1, 1), (3, 3)} == {case.parameters["stride"] for case in ran if case.parameters["dilation"] != (1, 1)}
    refusals = [case.record.checks["load"].message for case in results.cases if case.record.checks["load"].message]
    assert refusals and all("'conv' is empty" in message for message in refusals)


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize(
    ("target", "sample"), [("ethos-u55-128", 30), ("litert", 6), ("onnxruntime", 12), ("tensorrt", 6)]
)
def test_a_sample_passes(name, target, sample):
    summary = conformance.run(name, target=target, sample=sample, seed=sample).summary
    assert (summary["cases"], summary["failures"]) == (sample, [])


def test_vela_says_where_each_case_runs():
    suite = conformance.SUITES["transposed-conv"]
    grid = {**suite.grids[0], "kernel": (2, 2), "stride": [(2, 2), (4, 4)], "padding": "VALID", "mode": "int8"}
    results = conformance.run(replace(suite, grids=grid), vela=True)
    assert list(results.table.device) == ["NPU", "CPU"]
    assert "stride" in results.table.placement[1]
    assert ["TRANSPOSE_CONV" in op_names(case.record.vela) for case in results.cases] == [False, True]
