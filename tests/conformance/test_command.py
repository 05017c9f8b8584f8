import json

import pytest

from workbench.cli import main

SUITES = """
from workbench.conformance import Suite

def relu(op, gain):
    print("building")
    x = op.input([2, 8])
    op.node("Relu", x)
    return x.clip(0) * gain

right = Suite("right", relu, {"gain": 1})
wrong = Suite("wrong", relu, {"gain": [1, 2], "mode": "float"})
"""


@pytest.fixture
def suites(tmp_path):
    (tmp_path / "suites.py").write_text(SUITES)
    return tmp_path / "suites.py"


def test_a_failure_exits_with_1_and_is_listed(suites, capsys):
    assert main(["conformance", f"{suites}:wrong", "--json"]) == 1
    summary = json.loads(capsys.readouterr().out)
    assert [summary[key] for key in ("cases", "passed", "expected_failures", "failed")] == [2, 1, 0, 1]
    assert [failure["parameters"] for failure in summary["failures"]] == [{"gain": "2", "mode": "float"}]
    assert main(["conformance", f"{suites}:wrong"]) == 1
    assert "failed: case 1 (gain=2, mode=float)" in capsys.readouterr().out


def test_the_report_and_the_cases_are_written(suites, tmp_path, capsys):
    report, cases = tmp_path / "report.html", tmp_path / "cases"
    assert main(["conformance", f"{suites}:right", "--report", str(report), "--save", str(cases)]) == 0
    assert "3 cases, 3 passed" in capsys.readouterr().out
    assert "gain=1, mode=16x8" in report.read_text("utf-8")
    assert sorted(path.name for path in cases.iterdir()) == ["0000.zip", "0001.zip", "0002.zip"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("cnov", "Did you mean 'conv'"), ("absent.py", "no file"), ("suites.py", "Name one"), ("add --jobs 0", "--jobs")],
)
def test_a_mistake_exits_with_2(suites, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(suites.parent)
    assert main(["conformance", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
