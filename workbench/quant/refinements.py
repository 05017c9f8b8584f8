"""Refinements: what a recipe can ask for to win accuracy back without training."""

from __future__ import annotations

from dataclasses import dataclass


class Refinement:
    """A step that improves a quantized model from calibration samples alone."""


@dataclass(frozen=True)
class Equalize(Refinement):
    """Evens out the ranges of channels by moving factors between neighbouring layers."""


@dataclass(frozen=True)
class CorrectBias(Refinement):
    """Subtracts each layer's measured mean error from its bias."""


@dataclass(frozen=True)
class OptimizeRounding(Refinement):
    """Rounds weights so that their errors cancel in the layer's output."""


REFINEMENTS: dict[str, type[Refinement]] = {kind.__name__: kind for kind in (Equalize, CorrectBias, OptimizeRounding)}
