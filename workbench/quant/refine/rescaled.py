"""The statistics of tensors whose channels have been divided by factors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from workbench.data.dataset import Batch
from workbench.graph.model import Model
from workbench.quant.refine.channels import along
from workbench.quant.refine.feeds import watch
from workbench.quant.stats import Observer, Stats, TensorStats
from workbench.runtime.session import Runtime


def rescaled_stats(
    model: Model, stats: Stats, wanted: Sequence[tuple[str, np.ndarray]], batches: Sequence[Batch], runtime: Runtime
) -> list[TensorStats]:
    """For each tensor and its factors: a histogram from the batches, and a range that covers all the data."""
    if not wanted:
        return []
    observers, ranks = [Observer() for _ in wanted], {}
    for batch, arrays in watch(model, [name for name, _ in wanted], batches, runtime, "Measuring equalised ranges"):
        for (name, factors), observer in zip(wanted, observers, strict=True):
            observer.see(arrays[name] / factors, batch.count + batch.filler)
            ranks[name] = arrays[name].ndim
    return [
        _with_whole_range(observer.result(), stats[name], factors, ranks[name])
        for (name, factors), observer in zip(wanted, observers, strict=True)
    ]


def _with_whole_range(measured: TensorStats, before: TensorStats, factors: np.ndarray, rank: int) -> TensorStats:
    channels = before.channels
    vector = along(factors, channels.axis - rank, channels.low.size) if channels and before.finite else None
    if channels is None or vector is None:
        return measured
    return replace(measured, low=float((channels.low / vector).min()), high=float((channels.high / vector).max()))
