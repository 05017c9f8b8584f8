"""One float run of a module, call by call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from workbench.frontends.torch.calls import Address, Interceptor
from workbench.frontends.torch.export import arguments, float_copy
from workbench.qat.torch.simulation import NORM_ARGUMENTS
from workbench.qat.wiring import Call
from workbench.runtime.session import Feed


class Recording(Interceptor):
    """Runs a copy of `model` on `feed`, and keeps the calls at `wanted` addresses.

    Attributes:
        stored: By address and position, the name of a parameter or buffer, or a constant.
        mutating: The calls that write their result into their first operand.
    """

    def __init__(self, model: nn.Module, feed: Feed, wanted: Collection[str]) -> None:
        self.calls: dict[str, Call] = {}
        self.addresses: dict[str, Address] = {}
        self.stored: dict[tuple[str, int], str | torch.Tensor] = {}
        self.mutating: set[str] = set()
        self.counts: Counter[tuple[str, int, str]] = Counter()
        self._wanted = wanted
        own = float_copy(model)
        args, kwargs = arguments(own, feed)
        self._names = {id(tensor): name for name, tensor in (*own.named_parameters(), *own.named_buffers())}
        # What depends on an input or a parameter. The tensors are kept so that their ids are not used again.
        self._varying = {id(tensor): tensor for tensor in (*args, *kwargs.values(), *own.parameters())}
        self.attach(own)
        with torch.no_grad():
            own(*args, **kwargs)

    def call(self, address: Address, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        key, operands = str(address), pytree.tree_leaves((args, kwargs))
        before = self._arrays(operands) if key in self._wanted else {}
        version = operands[0]._version if operands and isinstance(operands[0], torch.Tensor) else None
        result = function(*args, **kwargs)
        results = pytree.tree_leaves(result)
        if key in self._wanted:
            stored = {at: found for at in before if (found := self._stored(operands[at])) is not None}
            self.stored.update({(key, at): found for at, found in stored.items()})
            norm = _norm_positions(function, args, kwargs, operands)
            self.calls[key] = Call(before, self._arrays(results), frozenset(stored), norm)
            self.addresses[key] = address
            if version is not None and result is operands[0] and result._version != version:
                self.mutating.add(key)
        if any(id(operand) in self._varying for operand in operands):
            self._varying.update({id(each): each for each in results if isinstance(each, torch.Tensor)})
        return result

    def finished(self, counts: Counter[tuple[str, int, str]]) -> None:
        self.counts = counts

    def _arrays(self, leaves: list[Any]) -> dict[int, np.ndarray]:
        arrays = {}
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point():
                arrays[position] = (leaf if id(leaf) in self._names else leaf.clone()).detach().numpy()
            elif type(leaf) in (int, float) and position < 2:  # the other operand of `x * 2`
                arrays[position] = np.array(leaf, np.float32)
        return arrays

    def _stored(self, operand: Any) -> str | torch.Tensor | None:
        if not isinstance(operand, torch.Tensor):
            return torch.tensor(float(operand))
        base = operand._base
        if base is not None and base.ndim == 1 and base.numel() == operand.numel() and id(base) in self._names:
            return self._names[id(base)]  # as in `gamma.view(1, -1, 1, 1)`
        return self._names.get(id(operand)) or (None if id(operand) in self._varying else operand.clone())


def _norm_positions(function: Any, args: tuple, kwargs: dict[str, Any], operands: list[Any]) -> tuple[int | None, ...]:
    if function not in NORM_ARGUMENTS:
        return ()
    given = {**dict(zip(NORM_ARGUMENTS[function], args, strict=False)), **kwargs}
    positions = {id(operand): at for at, operand in enumerate(operands) if operand is not None}
    return tuple(positions.get(id(given.get(name))) for name in ("weight", "bias", "running_mean", "running_var"))
