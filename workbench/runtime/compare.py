"""Comparing a model's outputs with a reference."""

from __future__ import annotations

import math

import numpy as np


class Sqnr:
    """Signal-to-quantization-noise ratio in dB, gathered batch by batch."""

    def __init__(self) -> None:
        self._noise = self._energy = self._total = 0.0
        self._values = self._samples = 0
        self._sum: np.ndarray | None = None
        self._ragged = False

    def add(self, reference: np.ndarray, output: np.ndarray, samples: int | None = None) -> Sqnr:
        """Add a batch of `samples` samples (by default, the length of axis 0)."""
        reference, output = np.atleast_1d(np.asarray(reference, np.float64), np.asarray(output, np.float64))
        if reference.shape != output.shape:
            self._noise = math.inf
            return self
        finite = np.isfinite(reference)
        if not finite.all():
            # A masked value is neither signal nor noise, as long as it stays masked.
            kept = ~finite & ((reference == output) | np.isnan(reference))
            reference, output = np.where(finite, reference, 0), np.where(kept, 0, output)
        error = reference - output
        self._noise += float(np.vdot(error, error))
        self._energy += float(np.vdot(reference, reference))
        self._total += float(reference.sum())
        self._values += reference.size
        samples = samples or len(reference)
        self._samples += samples
        if not reference.size or reference.size % samples:
            self._ragged = True
        elif not self._ragged:
            column_sums = reference.reshape(samples, -1).sum(0)
            self._ragged = self._sum is not None and self._sum.shape != column_sums.shape
            self._sum = column_sums if self._sum is None or self._ragged else self._sum + column_sums
        return self

    @property
    def plain(self) -> float:
        return _decibels(self._energy, self._noise)

    @property
    def centred(self) -> float:
        """Against the variation between samples, so that always answering the mean gives 0 dB.

        With one sample, equal samples or ragged shapes, it is centred on the overall mean.
        """
        return self.centred_with(self._noise)

    def centred_with(self, noise: float) -> float:
        """What `centred` would be with this sum of squared errors."""
        means = [self._total**2 / max(self._values, 1), 0.0]
        if self._sum is not None and not self._ragged:
            means.insert(0, float(np.vdot(self._sum, self._sum)) / self._samples)
        signals = [self._energy - mean for mean in means]
        return _decibels(next((signal for signal in signals if signal > 1e-13 * self._energy), 0.0), noise)


def _decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if signal > 0 and math.isfinite(noise) else -math.inf


def sqnr(reference: np.ndarray, output: np.ndarray, centred: bool = True) -> float:
    """SQNR in dB of arrays with samples along axis 0."""
    gathered = Sqnr().add(reference, output)
    return gathered.centred if centred else gathered.plain
