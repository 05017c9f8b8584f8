"""TFLite's windows know only SAME and VALID padding."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from workbench.npu.tensors import Editor, Quant, operand, options_of, quant_of, set_options, shape_of
from workbench.passes.engine import Rewriter


@dataclass(frozen=True)
class Axis:
    """A window along height or width. `after` is trimmed to what the last window reaches."""

    size: int
    outputs: int
    span: int
    stride: int
    before: int

    @property
    def after(self) -> int:
        return max((self.outputs - 1) * self.stride + self.span - self.size - self.before, 0)

    @property
    def is_same(self) -> bool:
        total = max((self.outputs - 1) * self.stride + self.span - self.size, 0)
        return self.outputs == -(-self.size // self.stride) and self.before == total // 2

    def runs(self) -> Iterator[tuple[int, int, int]]:
        """Neighbouring windows that keep the same length inside the input: first position, count and length."""
        starts = [index * self.stride - self.before for index in range(self.outputs)]
        windows = [(max(start, 0), min(start + self.span, self.size) - max(start, 0)) for start in starts]
        inner = [0 <= start <= self.size - self.span or -1 - index for index, start in enumerate(starts)]
        for _, group in itertools.groupby(zip(inner, windows, strict=True), lambda pair: pair[0]):
            members = [window for _, window in group]
            yield members[0][0], len(members), members[0][1]


def axes_of(node: ir.Node, before: tuple[int, ...] = (0, 0)) -> list[Axis]:
    options, size, outputs = options_of(node), shape_of(operand(node))[1:3], shape_of(node.outputs[0])[1:3]
    is_pool = "filterHeight" in options
    kernel = (options["filterHeight"], options["filterWidth"]) if is_pool else shape_of(node.inputs[1])[1:3]
    spans = [
        (taps - 1) * options.get(f"dilation{letter}Factor", 1) + 1 for taps, letter in zip(kernel, "HW", strict=True)
    ]
    return list(map(Axis, size, outputs, spans, (options["strideH"], options["strideW"]), before))


def choose_padding(rewriter: Rewriter) -> None:
    """Explicit padding → VALID or SAME where the trimmed padding equals one, or else a PAD before a VALID window."""
    e = Editor(rewriter.model.graph)
    for node in [node for node in e.graph if "pads" in node.attributes]:
        e.at(node)
        options, notes = options_of(node), []
        del node.attributes["pads"]
        set_options(node, padding="VALID")
        if node.attributes.pop("zeros", None) is not None and any(options["zeros"]):
            notes.append(_pad_before(e, node, axes_of(node, options["zeros"][:2]), options["zeros"][2:]))
        axes = axes_of(node, options["pads"][:2])
        if not any(axis.before or axis.after for axis in axes):
            rewriter.rewrote(node, notes[0] if notes else "no padding → VALID")
        elif all(axis.is_same for axis in axes) and _runs_as_same(node, axes):
            set_options(node, padding="SAME")
            rewriter.rewrote(node, f"{_amounts(axes)} → SAME")
        elif node.op_type == "AVERAGE_POOL_2D":
            rewriter.rewrote(node, f"{_amounts(axes)} is left out of the averages → a VALID pool for each border")
            _pool_by_region(e, node, axes)
        else:
            rewriter.rewrote(node, _pad_before(e, node, axes, [axis.after for axis in axes]))
    if rewriter.rewrites:
        e.sweep()


def _amounts(axes: list[Axis]) -> str:
    return f"padding {[(axis.before, axis.after) for axis in axes]}"


def _runs_as_same(node: ir.Node, axes: list[Axis]) -> bool:
    """Ethos-U55 and U65 take a stride over 3 only with VALID padding."""
    return quant_of(operand(node)) is None or all(axis.stride <= 3 for axis in axes)


def _pad_before(e: Editor, node: ir.Node, axes: list[Axis], most: list[int]) -> str:
    image, grid, fill = operand(node), quant_of(operand(node)), None
    amounts = [(axis.before, min(axis.after, limit)) for axis, limit in zip(axes, most, strict=True)]
    if node.op_type == "MAX_POOL_2D":
        lowest = np.finfo(np.float32).min if grid is None else grid.dtype.type(np.iinfo(grid.dtype).min)
        fill = e.constant(np.array(lowest), "lowest", grid)
    elif grid is not None and not _runs_as_same(node, axes):
        # Vela would absorb a PAD, and then fail on the padded window that it made.
        node.replace_input_with(0, _framed(e, image, grid, amounts))
        return f"padding {amounts} → a border of constants: a window with a stride over 3 must not be padded"
    node.replace_input_with(0, e.pad(image, [(0, 0), *amounts, (0, 0)], fill))
    reason = _why_not_absorbed(node, axes)
    outcome = "a PAD that the NPU absorbs into the window" if reason is None else f"a real PAD: {reason}"
    return f"padding {amounts} is neither SAME nor VALID → {outcome}"


def _framed(e: Editor, image: ir.Value, grid: Quant, amounts: list[tuple[int, int]]) -> ir.Value:
    for axis, sides in enumerate(amounts, 1):
        shapes = [(*shape_of(image)[:axis], size, *shape_of(image)[axis + 1 :]) for size in sides]
        before, after = (e.constant(np.full(shape, grid.zero_point, grid.dtype), "zeros", grid) for shape in shapes)
        image = e.concat([part for part in (before, image, after) if shape_of(part)[axis]], axis)
    return image


def _why_not_absorbed(node: ir.Node, axes: list[Axis]) -> str | None:
    """The conditions on which Vela turns a PAD back into the window's own padding."""
    if quant_of(operand(node)) is None:
        return "the layer runs in float"
    if node.op_type == "MAX_POOL_2D":
        return "a max pool needs its border filled with the lowest value"
    if node.op_type == "AVERAGE_POOL_2D":
        return "the NPU's average pool would not count the zeros"
    if any(max(axis.before, axis.after) >= axis.span for axis in axes):
        return "it is as wide as the kernel, so some windows hold nothing else"
    return None


def _pool_by_region(e: Editor, node: ir.Node, axes: list[Axis]) -> None:
    image, options = operand(node), options_of(node)
    batch, *_, channels = shape_of(image)
    rows = []
    for top, down, height in axes[0].runs():
        cells = []
        for left, across, width in axes[1].runs():
            size = ((down - 1) * axes[0].stride + height, (across - 1) * axes[1].stride + width)
            region = e.crop(image, (0, top, left, 0), (batch, *size, channels))
            window = {**options, "filterHeight": height, "filterWidth": width}
            cells.append(e.add(node.op_type, [region], (batch, down, across, channels), **window))
        rows.append(e.concat(cells, 2))
    joined = e.concat(rows, 1)
    e.replace(node, joined, joined.producer())
