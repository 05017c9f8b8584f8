"""An address for every torch call of a forward pass, which is the same in an export and in an eager run.

The export writes each call's address on its nodes. Training finds the call by that address and puts quantizers around
it, so that a bare `x + y` is reached as well as a module, and the user's `forward` stays as it is.
"""

from __future__ import annotations

import copy
import inspect
import math
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from workbench.errors import ModelError


class Address(NamedTuple):
    """The `ordinal`-th call of `function` in the `visit`-th run of the module at `path`."""

    path: str
    visit: int
    function: str
    ordinal: int

    def __str__(self) -> str:
        return f"{self.path}#{self.visit}:{self.function}#{self.ordinal}"


def function_name(function: Any) -> str:
    name = getattr(function, "__name__", "call")
    # A property such as `x.T` arrives as its descriptor's `__get__`.
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


class Interceptor:
    """Sees every torch call that a model makes. Subclasses override `call`."""

    def attach(self, model: nn.Module) -> None:
        for path, module in model.named_modules():
            module.forward = _ScopedForward(self, module, path)

    def call(self, address: Address, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def finished(self, counts: Counter[tuple[str, int, str]]) -> None:
        """Told after a forward pass how often each function was called, by path, visit and function."""


def attached(module: nn.Module) -> Interceptor | None:
    scoped = vars(module).get("forward")
    return scoped.interceptor if isinstance(scoped, _ScopedForward) else None


def detach(model: nn.Module) -> None:
    """Undo `Interceptor.attach`."""
    for module in model.modules():
        if isinstance(scoped := vars(module).get("forward"), _ScopedForward):
            del module.forward
            if scoped.replaced is not None:
                module.forward = scoped.replaced


def copy_module(model: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> nn.Module:
    """A deep copy in which each tensor that a module holds went through `convert`."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for held in (*module.parameters(recurse=False), *module.buffers(recurse=False), *vars(module).values()):
            if isinstance(held, torch.Tensor) and id(held) not in memo:
                if nn.parameter.is_lazy(held) or held.is_meta:
                    raise ModelError(f"{type(module).__name__} has no weights yet. Load them, or run the model once.")
                data = convert(held.detach())
                memo[id(held)] = nn.Parameter(data, held.requires_grad) if isinstance(held, nn.Parameter) else data
    try:
        return copy.deepcopy(model, memo)
    except Exception as error:  # whatever the user's attributes raise
        raise ModelError(
            f"Can't copy the {type(model).__name__}, which is needed to leave it untouched: {error}. "
            "Remove the attribute that copy.deepcopy(model) fails on."
        ) from error


class _Active(threading.local):
    """The pass that this thread is in. Like torch's own stack of modes, it is empty between passes."""

    current: _Pass | None = None


_active = _Active()


class _ScopedForward:
    """Stands in for a module's `forward`. Hooks would miss `model.forward(x)`, and leak their mode on an interrupt."""

    def __init__(self, interceptor: Interceptor, module: nn.Module, path: str) -> None:
        self.interceptor, self.module, self.path = interceptor, module, path
        self.replaced = vars(module).get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.replaced or type(self.module).forward.__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    @property
    def __code__(self) -> Any:
        return inspect.unwrap(self.__wrapped__).__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer = _active.current
        if outer is not None and outer.interceptor is self.interceptor:
            return outer.visit(self.path, self.__wrapped__, args, kwargs)
        run = _active.current = _Pass(self.interceptor)
        try:
            with run:
                result = run.visit(self.path, self.__wrapped__, args, kwargs)
        finally:
            _active.current = outer
        self.interceptor.finished(run.counts)
        return result


class _Pass(TorchFunctionMode):
    def __init__(self, interceptor: Interceptor) -> None:
        super().__init__()
        self.interceptor = interceptor
        self.counts: Counter[tuple[str, int, str]] = Counter()
        self._visits: Counter[str] = Counter()
        self._scope = ("", 0)

    def visit(self, path: str, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        outer, self._scope = self._scope, (path, self._visits[path])
        self._visits[path] += 1
        try:
            return forward(*args, **kwargs)
        finally:
            self._scope = outer

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if func in _SPELLED_OUT:
            with self:
                return _SPELLED_OUT[func](*args, **kwargs)
        if func is nn.functional.multi_head_attention_forward and _redispatch is not None:
            with self:
                return _redispatch(func, types, args, kwargs)
        key = (*self._scope, function_name(func))
        self.counts[key] += 1
        return self.interceptor.call(Address(*key, self.counts[key] - 1), func, args, kwargs)


def _silu(input: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    source = input.clone() if inplace else input
    result = source * torch.sigmoid(source)
    return input.copy_(result) if inplace else result


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    if enable_gqa:
        key, value = (part.repeat_interleave(query.size(-3) // part.size(-3), -3) for part in (key, value))
    scores = query @ key.transpose(-2, -1) * (1 / math.sqrt(query.size(-1)) if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is None:
        weights = scores.softmax(-1)
    else:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(scores.dtype)
        # torch gives zeros for a query that sees no key, where a plain softmax gives NaN.
        blind = attn_mask.amax(-1, keepdim=True) == -math.inf
        weights = (scores + attn_mask.masked_fill(blind, 0.0)).softmax(-1).masked_fill(blind, 0.0)
    return (nn.functional.dropout(weights, dropout_p) if dropout_p else weights) @ value


_SPELLED_OUT: dict[Any, Callable[..., torch.Tensor]] = {
    nn.functional.silu: _silu,
    nn.functional.scaled_dot_product_attention: _attention,
}
"""Calls that become several ONNX layers with quantizers between them, as calls that each become one."""

_redispatch = getattr(torch.overrides, "redispatch_function", None)  # older releases lack it
