"""Write one offline HTML report on a model."""

from __future__ import annotations

import argparse

from workbench.cli.shared import add_model_arguments, open_bench


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("-o", "--output", metavar="report.html", required=True)


def run(args: argparse.Namespace) -> None:
    print(f"wrote {open_bench(args).report(args.output)}")
