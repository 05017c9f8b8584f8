"""Quantize a trained model for a CPU, a GPU or an Arm Ethos-U NPU."""

from __future__ import annotations

import argparse
import io
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from pkgutil import iter_modules

import workbench
from workbench.errors import WorkbenchError


def main(argv: Sequence[str] | None = None) -> int:
    """Each command is a module of this package with `add_arguments(parser)` and `run(args)`."""
    parser = argparse.ArgumentParser(prog="workbench", description=__doc__)
    parser.add_argument("--version", action="version", version=workbench.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in (module.name for module in iter_modules(__path__) if module.name != "shared"):
        module = import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a layer's name need not fit the terminal's encoding
    args = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"workbench: warning: {message}", file=sys.stderr)
            return args.run(args) or 0
    except WorkbenchError as error:
        print(f"workbench: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("workbench: interrupted", file=sys.stderr)
        return 130
