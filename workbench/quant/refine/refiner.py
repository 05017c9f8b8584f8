"""Building refined models, without repeating work that an earlier one has done."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from workbench import jobs
from workbench.data.dataset import Batch
from workbench.graph.layers import Layer
from workbench.graph.model import Model
from workbench.graph.nodes import name_of
from workbench.quant.apply import apply
from workbench.quant.arithmetic import Encoding
from workbench.quant.calibrators import Calibrator
from workbench.quant.encodings import choose_encodings
from workbench.quant.plan import Plan, Site
from workbench.quant.quantized import Quantized
from workbench.quant.refine import bias, moments
from workbench.quant.refine.editing import owns_weights
from workbench.quant.refine.equalize import Equalized, Freedom, equalize
from workbench.quant.refine.moments import Features, Moments
from workbench.quant.refine.rescaled import rescaled_stats
from workbench.quant.refine.rounding import Rounded, round_weights
from workbench.quant.refine.store import Store
from workbench.quant.refinements import CorrectBias, Equalize, OptimizeRounding, Refinement
from workbench.quant.stats import Stats, TensorStats
from workbench.runtime.session import Runtime

_MOMENT_BYTES = 5 * 2**27
"""Of the moments that one pass over the samples gathers. A model with more takes several passes."""
_ENCODING_BYTES = 2**20


@dataclass(frozen=True)
class Refiner:
    """Args:
    batches: What refinements are fitted to.
    store: Work on this model, these statistics and these samples. Its keys tell the two splits apart by length.
    """

    model: Model
    plan: Plan
    stats: Stats
    batches: Sequence[Batch]
    runtime: Runtime
    store: Store

    def build(self, calibrator: Calibrator, refinements: Iterable[Refinement]) -> Quantized:
        """Steps run in the one order that makes sense: equalise, round, correct."""
        steps = {type(each): each for each in refinements}
        step = steps.get(Equalize)
        equalized = self._equalized(step) if isinstance(step, Equalize) else Equalized(self.model)
        stats = self._stats([equalized])[0]
        model, plan = equalized.model, equalized.extend(self.plan)
        variant = step and (step, self._freedom)
        key = ("encodings", len(self.batches), variant)
        known = self.store.get(key)
        known = self.store.put(key, {}, _ENCODING_BYTES) if known is None else known
        # This also refuses weights that are not finite, before any time is spent on them.
        choose_encodings(model, plan, calibrator, stats, cache=known)
        rounded = self._rounded(equalized) if OptimizeRounding in steps else {}
        if CorrectBias in steps:
            model, plan = bias.with_biases(model, plan)

        def rounder(site: Site, encoding: Encoding, values: np.ndarray) -> np.ndarray:
            if (own := rounded.get(site)) is None:
                return self.store.nearest(variant)(site, encoding, values)
            # A scale is coarsened where the bias would overflow.
            return (
                own.integers if encoding is own.encoding else encoding.quantize(own.encoding.dequantize(own.integers))
            )

        def write(written: Model) -> Quantized:
            pinned = {site.key: own.encoding for site, own in rounded.items()}
            encodings = choose_encodings(written, plan, calibrator, stats, pinned, known)
            return Quantized(apply(written, plan, encodings, rounder), model, plan, encodings, self.runtime)

        changes = {site.layer: own.bias_change for site, own in rounded.items() if own.bias_change is not None}
        written = bias.with_bias_changes(model, changes)
        quantized = write(written)
        if CorrectBias not in steps:
            return quantized
        return write(bias.with_bias_changes(written, bias.measure_bias_changes(quantized, written, self.batches)))

    def foresee(self, steps: Iterable[Equalize]) -> None:
        """Measure what these steps will need in one pass over the samples, not in one each."""
        self._stats([self._equalized(step) for step in steps])

    @cached_property
    def _freedom(self) -> Freedom:
        return Freedom.of(self.model, self.plan)

    def _equalized(self, step: Equalize) -> Equalized:
        key = ("equalized", step, self._freedom)
        if (found := self.store.get(key)) is None:
            found = equalize(self.model, self.stats, self._freedom, step.strength)
            self.store.put(key, found, found.size)
        return found

    def _stats(self, variants: Sequence[Equalized]) -> list[Stats]:
        """Statistics for each variant, in which those of the quantized tensors are right."""
        quantized = dict.fromkeys(name for site in self.plan.all_sites for name in site.grid.tensors)
        keys = [
            {
                name: ("stats", len(self.batches), name, each.signature(name))
                for name in quantized
                if name in each.factors
            }
            for each in variants
        ]
        found: dict[tuple, TensorStats] = {key: self.store.get(key) for own in keys for key in own.values()}
        missing = {
            key: (name, each.factors[name])
            for each, own in zip(variants, keys, strict=True)
            for name, key in own.items()
            if found[key] is None
        }
        measured = rescaled_stats(self.model, self.stats, list(missing.values()), self.batches, self.runtime)
        for key, stats in zip(missing, measured, strict=True):
            found[key] = self.store.put(key, stats, stats.keys.nbytes + stats.counts.nbytes)
        return [
            replace(self.stats, tensors={**self.stats, **{name: found[key] for name, key in own.items()}})
            for own in keys
        ]

    def _rounded(self, equalized: Equalized) -> dict[Site, Rounded]:
        rounded: dict[Site, Rounded] = {}
        missing: dict[Features, list[tuple[Site, Layer, tuple]]] = {}
        for site in self.plan.all_sites:
            layer = equalized.model.layers[site.layer]
            if site.role != "weight" or site.scheme.bits == 16 or not owns_weights(equalized.model, layer):
                continue
            features = Features.of(layer)
            scaling = equalized.signature(features.tensor, name_of(layer.output))
            key = ("rounded", len(self.batches), site.layer, site.scheme, scaling)
            if (found := self.store.get(key)) is not None:
                rounded[site] = found
            else:
                missing.setdefault(Features.of(self.model.layers[site.layer]), []).append((site, layer, key))
        for features, measured in jobs.progress(self._moments(list(missing)), "Rounding weights", len(missing)):
            for site, layer, key in missing[features]:
                own = round_weights(layer, site.scheme, measured, equalized.factors.get(Features.of(layer).tensor))
                rounded[site] = self.store.put(key, own, own.integers.nbytes + 2 * own.encoding.scale.nbytes)
        return rounded

    def _moments(self, wanted: list[Features]) -> Iterator[tuple[Features, Moments]]:
        """Of the original model, so that they serve every equalisation and every scheme."""
        passes: list[list[Features]] = []
        for features in wanted:
            if (found := self.store.get(("moments", len(self.batches), features))) is not None:
                yield features, found
            elif passes and sum(each.size for each in passes[-1]) + features.size <= _MOMENT_BYTES:
                passes[-1].append(features)
            else:
                passes.append([features])
        for together in passes:
            for features, found in moments.measure(self.model, together, self.batches, self.runtime).items():
                yield features, self.store.put(("moments", len(self.batches), features), found, features.size)
