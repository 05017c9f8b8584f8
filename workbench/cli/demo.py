"""Quantize and compile the embedded Fashion-MNIST model, and write it with its report."""

from __future__ import annotations

import argparse
from pathlib import Path

import workbench as wb
from workbench.cli.compile import describe
from workbench.cli.shared import coverage, kibibytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="DIR", type=Path, default=Path("demo-output"))


def run(args: argparse.Namespace) -> None:
    from workbench import demo

    bench = wb.load_demo()
    quantized = bench.quantize()
    quantized.validate()
    result = bench.evaluate(f"{demo.SAMPLES}:inputs")
    print(f"Fashion-MNIST, {result.samples:,} test images, {coverage(bench)}")
    print(f"  float  accuracy {result.float_score:.1%}  size {kibibytes(bench.source.size_bytes)}")
    print(f"  int8   accuracy {result.score:.1%}  size {kibibytes(quantized.size_bytes)}  SQNR {result.sqnr_db:.1f} dB")
    written = [quantized.save(args.output / "model.int8.onnx"), bench.report(args.output / "report.html")]

    bench.target = "ethos-u55-128"
    compiled = bench.compile()
    print(describe(compiled))
    written += [compiled.save(args.output / "npu"), bench.report(args.output / "npu" / "report.html")]
    print("wrote " + ", ".join(map(str, written)))
