"""The state of one model's quantization, and the caches behind it."""

from workbench.bench.bench import Bench

__all__ = ["Bench"]
