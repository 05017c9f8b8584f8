"""From a plan to a Q/DQ model: choose the encodings, refine, and write them."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any

from workbench.data.dataset import Dataset
from workbench.graph.model import Model
from workbench.quant.apply import apply
from workbench.quant.arithmetic import Encoding
from workbench.quant.encodings import choose_encodings
from workbench.quant.plan import Plan, SiteKey
from workbench.quant.quantized import Quantized
from workbench.quant.recipe import Recipe
from workbench.quant.stats import Stats
from workbench.runtime.session import DEFAULT_RUNTIME, Runtime


def quantize(
    model: Model,
    plan: Plan,
    recipe: Recipe,
    stats: Stats | None,
    samples: Dataset | None = None,
    runtime: Runtime = DEFAULT_RUNTIME,
    *,
    pinned: Mapping[SiteKey, Encoding] | None = None,
    cache: MutableMapping[Any, Any] | None = None,
) -> Quantized:
    """`cache` keeps work between calls with the same `model`, `stats` and `samples`."""
    encodings = choose_encodings(model, plan, recipe.calibrator, stats, pinned, cache)
    return Quantized(apply(model, plan, encodings), model, plan, encodings, runtime)
