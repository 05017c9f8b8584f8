"""A quantized model with only some of its quantizers, and what that does to the outputs."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from workbench.analysis.evaluation import Answers, output_errors
from workbench.analysis.incremental import Samples
from workbench.analysis.lab import Lab
from workbench.graph import nodes
from workbench.graph.model import Model
from workbench.quant.apply import apply
from workbench.quant.arithmetic import Encoding
from workbench.quant.plan import Decision, Site, SiteKey
from workbench.quant.quantized import Quantized
from workbench.quant.recipe import Recipe
from workbench.quant.target import Target
from workbench.runtime.memo import Memo


class Study(NamedTuple):
    """A `Lab`, with one recipe on one target and the samples to measure on. `memo` lasts as long as the study."""

    lab: Lab
    recipe: Recipe
    target: Target
    samples: Samples
    memo: Memo

    @property
    def quantized(self) -> Quantized:
        return self.memo.get(
            "quantized", lambda: self.lab.quantize(self.recipe, self.lab.place(self.recipe, self.target))
        )

    def sqnr_with(self, sites: Collection[SiteKey]) -> float:
        """The worst output's SQNR with only these quantizers."""
        reference = self.memo.get("reference", lambda: self._answer(self.lab.model))
        refined = bool(self.recipe.refinements)
        return worst_sqnr(reference, self._answer(_with_only(self.quantized, sites, refined)))

    def _answer(self, model: Model) -> Answers:
        return self.lab.runner.answer(model, self.samples, exact=False)


def worst_sqnr(reference: Answers, answers: Answers) -> float:
    return min(error.centred for error in output_errors(reference, answers).values())


def _with_only(quantized: Quantized, sites: Collection[SiteKey], refined: bool) -> Model:
    """The Q/DQ model without the other sites. The scales and integers stay as they are."""

    def reduced(decision: Decision) -> Decision:
        kept = tuple(site for site in decision.sites if site.key in sites)
        whole = {"input", "weight"} <= {site.role for site in kept}
        return replace(decision, sites=kept, integer_bias=decision.integer_bias and whole)

    def integers(site: Site, encoding: Encoding, values: np.ndarray) -> np.ndarray:
        stored = nodes.constant(nodes.stored_source(quantized.model.layers[site.layer].node.inputs[site.index]))
        assert stored is not None
        return stored

    plan = replace(quantized.plan, decisions={name: reduced(each) for name, each in quantized.plan.decisions.items()})
    rounded = [site.layer for site in plan.all_sites if site.role == "weight"]
    model = _with_corrected_biases(quantized, rounded) if refined else quantized.float_model
    return apply(model, plan, quantized.encodings, integers)


def _with_corrected_biases(quantized: Quantized, names: list[str]) -> Model:
    """A refined bias makes up for the rounding of its layer's weights, so it goes with them."""
    model = Model(quantized.float_model.clone(), quantized.float_model.name)
    written = {node.name: node for node in quantized.model.graph.all_nodes()}
    book = nodes.NameBook(model.values)
    for node, index in filter(None, [model.layers[name].bias_slot for name in names]):
        bias = written[node.name].inputs[index]
        stored, dequantize = nodes.constant(nodes.stored_source(bias)), bias and bias.producer()
        if stored is not None:
            scale = nodes.constant(dequantize.inputs[1]) if dequantize else None
            real = ir.Tensor(np.asarray(stored if scale is None else stored * scale, np.float32))
            value = ir.val(book.claim(f"{node.name}/corrected"), real.dtype, real.shape, const_value=real)
            model.graph.register_initializer(value)
            node.replace_input_with(index, value)
    return Model(model.ir, model.name)
