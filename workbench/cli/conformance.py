"""Sweep one op's parameters, and check that float, Q/DQ and the .tflite file agree. Exits with 1 if a case fails."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, redirect_stdout
from typing import TYPE_CHECKING, Any

from workbench import files
from workbench.errors import WorkbenchError

if TYPE_CHECKING:
    from workbench.conformance import Suite

_FAILURES_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suite", metavar="SUITE", help="depthwise, conv, ..., or FILE.py[:NAME] for a suite of your own"
    )
    parser.add_argument("--json", action="store_true", help="print the counts and the failures as one object")
    parser.add_argument("--target", metavar="T", default="ethos-u55-128", help="(default: ethos-u55-128)")
    parser.add_argument("--vela", action="store_true", help="also compile each case with Vela")
    parser.add_argument("--sample", metavar="N", type=int, help="run only N of the cases")
    parser.add_argument("--seed", metavar="S", type=int, default=0, help="which cases --sample picks")
    parser.add_argument("--jobs", metavar="N", type=int, default=1, help="worker processes")
    parser.add_argument("--report", metavar="FILE", help="write the matrix as an HTML file")
    parser.add_argument("--save", metavar="DIR", help="write each case as a zip file, to run on a device")


def run(args: argparse.Namespace) -> int:
    from workbench import conformance

    if args.jobs < 1:
        raise WorkbenchError(f"--jobs takes a number of processes from 1 up, not {args.jobs}.")
    spawn = multiprocessing.get_context("spawn")
    # Whatever a user's own suite prints must not mix with the JSON.
    with redirect_stdout(sys.stderr), ProcessPoolExecutor(args.jobs, spawn) if args.jobs > 1 else nullcontext() as pool:
        options = {name: getattr(args, name) for name in ("target", "vela", "sample", "seed")}
        results = conformance.run(_suite(args.suite), **options, executor=pool)
    summary = results.summary
    print(json.dumps(summary) if args.json else _describe(summary))
    if args.report:
        results.report(args.report)
    if args.save:
        results.save(args.save)
    return 1 if summary["failed"] else 0


def _suite(given: str) -> Suite | str:
    from workbench.conformance import Suite

    file, is_file, name = given.rpartition(".py")
    if not is_file or name[:1] not in ("", ":"):
        return given
    path, name = files.as_path(f"{file}.py"), name[1:]
    if not path.is_file():
        raise WorkbenchError(f"There is no file {path}.")
    try:
        defined = runpy.run_path(str(path))
    except Exception as error:
        raise WorkbenchError(f"Running {path} fails with {type(error).__name__}: {error}") from error
    suites = {value.name: value for value in defined.values() if isinstance(value, Suite)}
    if not suites:
        raise WorkbenchError(f"{path} has no suite. Keep one in a variable: suite = conformance.Suite(...).")
    if name in suites or (not name and len(suites) == 1):
        return suites[name or next(iter(suites))]
    raise WorkbenchError(f"{path} has the suites {', '.join(suites)}. Name one: {path}:{next(iter(suites))}.")


def _describe(summary: dict[str, Any]) -> str:
    lines = [
        "{suite} for {target}: {cases:,} cases, {passed:,} passed, {expected_failures:,} expected failures, "
        "{failed:,} failed".format(**summary)
    ]
    if summary["on_npu"] or summary["vela"]:
        source = "says Vela" if summary["vela"] else "predicted; --vela asks Vela"
        lines.append(f"{summary['on_npu']:,} on the NPU, {summary['on_cpu']:,} on the CPU ({source})")
    lines += [f"expected, {count:,} × {reason}" for reason, count in summary["expected"].items()]
    for failure in summary["failures"][:_FAILURES_SHOWN]:
        parameters = ", ".join(f"{name}={value}" for name, value in failure["parameters"].items())
        lines += [f"{failure['status']}: case {failure['case']} ({parameters})", f"  {failure['reason']}"]
    if summary["failed"] > _FAILURES_SHOWN:
        lines.append(f"and {summary['failed'] - _FAILURES_SHOWN:,} more, which --json and --report list")
    return "\n".join(lines)
