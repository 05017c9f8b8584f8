"""Counting the primitive ops that a model's outputs depend on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from workbench.errors import ModelError
from workbench.graph import nodes
from workbench.graph.model import Model

_FUSED = {f"com.microsoft.Fused{op}": op for op in ("Conv", "Gemm", "MatMul")}
"""ONNX Runtime's fused kernels, which carry their activation as an attribute."""


def op_frequencies(model: Model) -> dict[str, int]:
    """How often each op occurs, most frequent first, looking inside subgraphs, local functions and fused kernels.

    Constants are not ops, and neither is anything that no output depends on.
    """
    counts = Counter(op for node in live_nodes(model.ir) for op in primitive_ops(node))
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def primitive_ops(node: ir.Node) -> list[str]:
    if (main := _FUSED.get(nodes.op_of(node))) is None:
        return [node.op_type]
    residual = ["Add"] if nodes.input_of(node, 3) is not None else []
    return [main, *residual, *filter(None, [nodes.attribute(node, "activation")])]


def live_nodes(model: ir.Model) -> list[ir.Node]:
    """The nodes that the outputs depend on. A call stands for its function's nodes, which come once for each call."""
    return list(_live(model, model.graph, set(model.graph.outputs), ()))[::-1]


def _live(model: ir.Model, graph: ir.Graph, needed: set[ir.Value], calls: tuple[object, ...]) -> Iterator[ir.Node]:
    """Walks backwards, adding to `needed` what each live node reads."""
    for node in reversed(graph):
        if needed.isdisjoint(node.outputs) or nodes.op_of(node) == "Constant":
            continue
        read: Iterable[ir.Value | None] = node.inputs
        if (function := model.functions.get(node.op_identifier())) is None:
            yield node
            for inner in nodes.subgraphs(node):
                needed.update(inner.outputs)
                yield from _live(model, inner, needed, calls)
        elif node.op_identifier() in calls:
            raise ModelError(f"The local function {function.name!r} calls itself, which ONNX does not allow.")
        else:
            inside = {
                formal for formal, actual in zip(function.outputs, node.outputs, strict=False) if actual in needed
            }
            yield from _live(model, function.graph, inside, (*calls, node.op_identifier()))
            read = [actual for formal, actual in zip(function.inputs, node.inputs, strict=False) if formal in inside]
        needed.update(value for value in read if value is not None)
