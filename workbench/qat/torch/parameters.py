"""Choosing, grouping, freezing and rounding a model's parameters."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from workbench.errors import ModelError, RecipeError
from workbench.qat.torch.modules import QuantModule
from workbench.qat.torch.quantizer import TORCH
from workbench.qat.torch.simulation import simulations


def match_parameters(model: nn.Module, patterns: Sequence[str] | str) -> list[nn.Parameter]:
    """The parameters in whose name one of the regular expressions is found, each once, in the model's order."""
    try:
        compiled = [re.compile(pattern) for pattern in ([patterns] if isinstance(patterns, str) else patterns)]
    except re.error as error:
        raise RecipeError(f"{error.pattern!r} is not a regular expression: {error}.") from error
    named = model.named_parameters(remove_duplicate=False)
    return list(dict.fromkeys(parameter for name, parameter in named if any(each.search(name) for each in compiled)))


def group_parameters(
    model: nn.Module,
    patterns_list: Sequence[Sequence[str]],
    lrs: Sequence[float] | None = None,
    momentums: Sequence[float] | None = None,
    weight_decays: Sequence[float] | None = None,
) -> list[dict[str, Any]]:
    """An optimizer's parameter groups, one for each list of patterns. A parameter goes to the first that matches it."""
    if not isinstance(patterns_list, list | tuple) or not all(isinstance(each, list | tuple) for each in patterns_list):
        raise TypeError(
            f"patterns_list must be list of list of patterns, such as [['conv1'], ['fc']], not {patterns_list!r}."
        )
    options = {"lr": lrs, "momentum": momentums, "weight_decay": weight_decays}
    given = {key: values for key, values in options.items() if values is not None}
    for key, values in given.items():
        if not hasattr(values, "__len__") or len(values) != len(patterns_list):
            raise TypeError(
                f"The length of {key}s must match the {len(patterns_list)} lists of patterns, but it is {values!r}."
            )
    groups, taken = [], set[nn.Parameter]()
    for index, patterns in enumerate(patterns_list):
        members = [parameter for parameter in _matched(model, patterns) if parameter not in taken]
        taken.update(members)
        groups.append({"params": members, **{key: values[index] for key, values in given.items()}})
    return groups


def freeze_parameters(model: nn.Module, patterns: Sequence[str] | str) -> None:
    """Stop training the parameters that match."""
    for parameter in _matched(model, patterns):
        parameter.requires_grad_(False)
        parameter.grad = None  # an optimizer would go on stepping with the last one


def quant_weight_inplace(model: nn.Module) -> None:
    """Put each quantized layer's weights on their grid. Where a batch norm is folded, that is after folding."""
    modules, trained = [each for each in model.modules() if isinstance(each, QuantModule)], simulations(model)
    if not modules and not trained:
        raise ModelError(f"The {type(model).__name__} has no quantized layer. Use bench.trainable(), or QuantConv2d.")
    with torch.no_grad():
        for module in modules:
            if module.weight_quantizer.quantizes:
                module.weight.copy_(TORCH.fake_quantize(module.weight, *module.weight_quantizer._grid(module.weight)))
        for simulation in trained:
            simulation.rewrite_weights(TORCH.quantized_kernel)


def _matched(model: nn.Module, patterns: Sequence[str] | str) -> list[nn.Parameter]:
    found = match_parameters(model, patterns)
    if patterns and not found:
        warnings.warn(f"No parameter matches {patterns!r}. model.named_parameters() lists them.", stacklevel=3)
    return found
