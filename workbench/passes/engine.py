"""The pass engine: runs passes on copies of a model and records what each one did."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench import jobs
from workbench.display import Displayable
from workbench.graph import nodes
from workbench.graph.model import Model
from workbench.graph.shapes import infer_shapes


@dataclass(frozen=True)
class Note:
    """A rewrite that was made, or a near match that was refused."""

    layer: str
    text: str


class Rewriter:
    """A pass's handle on its own copy of the model. A pass that edits the graph must call `rewrote`."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.rewrites: list[Note] = []
        self.refusals: list[Note] = []
        self._node_names = nodes.NameBook(node.name for node in model.graph.all_nodes())
        self._value_names = nodes.NameBook(value.name for value in nodes.all_values(model))

    def nodes(self, *ops: str) -> Iterator[ir.Node]:
        """The nodes of these op types (or all), subgraphs included, skipping any that were removed meanwhile."""
        for node in list(self.model.graph.all_nodes()):
            if node.graph is not None and (not ops or nodes.op_of(node) in ops):
                yield node

    def rewrote(self, node: ir.Node, text: str) -> None:
        self.rewrites.append(Note(nodes.name_of(node), text))

    def refuse(self, node: ir.Node, reason: str) -> None:
        self.refusals.append(Note(nodes.name_of(node), reason))

    def constant(self, array: np.ndarray, name: str) -> ir.Value:
        """A new initializer of the main graph."""
        value = ir.val(self._value_names.claim(name), const_value=ir.tensor(array))
        value.shape, value.dtype = ir.Shape(array.shape), ir.DataType.from_numpy(array.dtype)
        self.model.graph.register_initializer(value)
        return value

    def insert(
        self,
        before: ir.Node,
        op: str,
        inputs: Sequence[ir.Value | None],
        name: str,
        attributes: Mapping[str, Any] | None = None,
    ) -> ir.Node:
        """A new one-output node, placed just before another."""
        node = ir.node(op, inputs, attributes or {}, name=self._node_names.claim(name))
        node.outputs[0].name = self._value_names.claim(f"{node.name}:0")
        before.prepend(node)
        return node


@dataclass(frozen=True)
class Pass:
    name: str
    rewrite: Callable[[Rewriter], None]


@dataclass(frozen=True)
class Step:
    name: str
    before: Model
    after: Model
    rewrites: tuple[Note, ...]
    refusals: tuple[Note, ...]


@dataclass(frozen=True)
class Trace(Displayable):
    source: Model
    steps: tuple[Step, ...]

    @property
    def model(self) -> Model:
        """The model after the last pass."""
        return self.steps[-1].after if self.steps else self.source


def run_passes(model: Model, passes: Iterable[Pass]) -> Trace:
    source, steps = model, []
    for each in passes:
        jobs.checkpoint()
        rewriter = Rewriter(model.clone())
        each.rewrite(rewriter)
        after = model
        if rewriter.rewrites:
            infer_shapes(rewriter.model)
            after = Model(rewriter.model, model.name)
        steps.append(Step(each.name, model, after, tuple(rewriter.rewrites), tuple(rewriter.refusals)))
        model = after
    return Trace(source, tuple(steps))
