"""Three ops as ONNX's specification defines them, because its reference evaluator gets them wrong.

It misplaces the bias of a grouped ConvTranspose, mixes up a MaxPool's pads at stride 1, and shifts the windows of an
AveragePool with `ceil_mode`. Nothing here is shared with the code that the sweeps test.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

Attributes = dict[str, Any]


def _per_axis(attributes: Attributes, name: str, rank: int, default: int = 1) -> np.ndarray:
    return np.array(attributes.get(name, [default] * rank))


def _pads(attributes: Attributes, total: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Before and after. `total` is what the SAME modes share out."""
    smaller, larger = total // 2, total - total // 2
    explicit = _per_axis(attributes, "pads", 2 * len(total), 0).reshape(2, -1)
    modes = {b"SAME_UPPER": (smaller, larger), b"SAME_LOWER": (larger, smaller)}
    return modes.get(attributes.get("auto_pad", b""), (explicit[0], explicit[1]))


def _cells(first: Iterable[int], step: Iterable[int], count: Iterable[int]) -> tuple[Any, ...]:
    return ..., *(slice(a, a + s * n, s) for a, s, n in zip(first, step, count, strict=True))


def _conv_transpose(attributes: Attributes, x: np.ndarray, weights: np.ndarray, bias: Any = None) -> np.ndarray:
    rank, size, groups = x.ndim - 2, np.array(x.shape[2:]), attributes.get("group", 1)
    strides, dilations = (_per_axis(attributes, name, rank) for name in ("strides", "dilations"))
    span = (np.array(weights.shape[2:]) - 1) * dilations + 1
    whole = (size - 1) * strides + span + _per_axis(attributes, "output_padding", rank, 0)
    if "output_shape" in attributes and attributes.get("auto_pad") != b"SAME_UPPER":
        attributes = {**attributes, "auto_pad": b"SAME_LOWER"}
    before, after = _pads(attributes, whole - attributes.get("output_shape", size * strides))
    grouped = x.reshape(len(x), groups, -1, *size)
    full = np.zeros((len(x), groups, weights.shape[1], *whole))
    for tap in np.ndindex(weights.shape[2:]):
        matrices = weights[(..., *tap)].reshape(groups, -1, weights.shape[1])
        full[_cells(tap * dilations, strides, x.shape[2:])] += np.einsum("ngi...,gio->ngo...", grouped, matrices)
    grown = np.maximum(-np.array([before, after]), 0)
    full = np.pad(full.reshape(len(x), -1, *whole), [(0, 0), (0, 0), *grown.T])
    result = full[_cells(before + grown[0], [1] * rank, whole - before - after)]
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


def _pool(reduce: Callable[..., np.ndarray], attributes: Attributes, x: np.ndarray) -> np.ndarray:
    rank, size, kernel = x.ndim - 2, np.array(x.shape[2:]), attributes["kernel_shape"]
    strides, dilations = (_per_axis(attributes, name, rank) for name in ("strides", "dilations"))
    span = (np.array(kernel) - 1) * dilations + 1
    before, after = _pads(attributes, np.maximum((size - 1) // strides * strides + span - size, 0))
    rounded = np.ceil if attributes.get("ceil_mode") else np.floor
    count = rounded((size + before + after - span) / strides).astype(int) + 1
    if attributes.get("ceil_mode"):
        count -= (count - 1) * strides >= size + before  # no window starts in the padding after the input
    # NaN marks the cells that do not count. What ceil_mode reaches past the padding never does.
    fill = 0 if attributes.get("count_include_pad") else np.nan
    padded = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)], constant_values=fill)
    padded = np.pad(padded, [(0, 0), (0, 0), *((0, stride) for stride in strides)], constant_values=np.nan)
    return reduce([padded[_cells(tap * dilations, strides, count)] for tap in np.ndindex(*kernel)], axis=0)


DEFINITIONS: dict[str, Callable[..., np.ndarray]] = {
    "ConvTranspose": _conv_transpose,
    "AveragePool": partial(_pool, np.nanmean),
    "MaxPool": partial(_pool, np.nanmax),
}
