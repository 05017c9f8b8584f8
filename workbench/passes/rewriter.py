"""The edits that passes make, each leaving names unique and the model's interface as it was."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.graph import nodes
from workbench.graph.names import scopes
from workbench.graph.node_shapes import infer_node


@dataclass(frozen=True)
class Note:
    """A rewrite that was made, or a near match that was refused."""

    layer: str
    text: str


class Rewriter:
    """A pass's handle on its own copy of the model. A pass that edits the graph must call `rewrote`.

    Copies share their weights and type objects: give a value a new `const_value` or `type`, never write into one.
    """

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.rewrites: list[Note] = []
        self.refusals: list[Note] = []
        self._first_names = [nodes.name_of(node) for node in model.graph.all_nodes()]

    @cached_property
    def _node_names(self) -> nodes.NameBook:
        return nodes.NameBook(self._first_names)

    @cached_property
    def _value_names(self) -> nodes.NameBook:
        return nodes.NameBook(value.name for value in nodes.all_values(self.model))

    @cached_property
    def _scope_sizes(self) -> Counter[str]:
        return Counter(scope for name in self._first_names for scope in scopes(name))

    def nodes(self, *ops: str) -> Iterator[ir.Node]:
        """The nodes of these op types (or all), subgraphs included, skipping any that were removed meanwhile."""
        for node in list(self.model.graph.all_nodes()):
            if node.graph is not None and (not ops or nodes.op_of(node) in ops):
                yield node

    def rewrote(self, node: ir.Node | ir.Value, text: str) -> None:
        self.rewrites.append(Note(nodes.name_of(node), text))

    def refuse(self, node: ir.Node, reason: str) -> None:
        self.refusals.append(Note(nodes.name_of(node), reason))

    def node_name(self, wanted: str) -> str:
        return self._node_names.claim(wanted)

    def value_name(self, wanted: str) -> str:
        return self._value_names.claim(wanted)

    def scope_of(self, parts: Sequence[ir.Node]) -> str | None:
        """The innermost scope that holds just these nodes: the author's name for what they make up together."""
        shared = os.path.commonprefix([list(scopes(nodes.name_of(node))) for node in parts])
        if not shared or self._scope_sizes[shared[-1]] != len(parts):
            return None
        return self.node_name(shared[-1])

    def constant(self, array: np.ndarray | ir.TensorProtocol, name: str) -> ir.Value:
        """A new initializer of the main graph."""
        value = ir.val(self.value_name(name))
        _store(value, array)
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
        node = self._create(op, inputs, name, attributes)
        before.prepend(node)
        return node

    def insert_after(self, value: ir.Value, op: str, name: str, attributes: Mapping[str, Any] | None = None) -> ir.Node:
        """A new node that reads `value`, placed where every reader of `value` could read it."""
        node, producer = self._create(op, [value], name, attributes), value.producer()
        if producer is not None:
            producer.append(node)
        elif value.graph is not None:
            value.graph[0].prepend(node)
        return node

    def append(
        self,
        node: ir.Node,
        op: str,
        operands: Sequence[ir.Value],
        name: str,
        attributes: Mapping[str, Any] | None = None,
    ) -> ir.Node:
        """A new node that reads `node`'s first output and `operands`, and whose result everyone else reads instead."""
        old = node.outputs[0]
        new = self._create(op, [old, *operands], name, attributes)
        node.append(new)
        result = new.outputs[0]
        result.type, result.shape = old.type, old.shape
        self.replace(old, result, [use for use in old.uses() if use.node is not new])
        return new

    def set_input(self, node: ir.Node, index: int, value: ir.Value | None) -> None:
        """Rewire one input, and remove whatever only the old one needed."""
        if index >= len(node.inputs):
            node.resize_inputs(index + 1)
        old = node.inputs[index]
        node.replace_input_with(index, value)
        self.prune(old)

    def set_constant(self, node: ir.Node, index: int, array: np.ndarray, role: str) -> None:
        """Make an input this array. A constant that others read too is left as it is for them."""
        old = nodes.input_of(node, index)
        if old is not None and old.is_initializer() and len(old.uses()) == 1 and not old.is_graph_output():
            _store(old, array)
        else:
            self.set_input(node, index, self.constant(array, f"{node.name}.{role}"))

    def set_attributes(self, node: ir.Node, **values: Any) -> None:
        """Set attributes; None removes one."""
        for name, value in values.items():
            if value is None:
                node.attributes.pop(name, None)
            else:
                node.attributes[name] = ir.convenience.convert_attribute(name, value)

    def can_replace(self, old: ir.Value, new: ir.Value) -> bool:
        """Whether `replace` needs no Identity: a graph's output must be computed in it, and has just one name."""
        producer = new.producer()
        inside = producer is not None and producer.graph is old.graph and not new.is_graph_output()
        return inside or not old.is_graph_output()

    def replace(self, old: ir.Value, new: ir.Value, uses: Iterable[tuple[ir.Node, int]] | None = None) -> None:
        """Let all (or these) readers of the node output `old` read `new`. Graph outputs move too, under their names."""
        for user, index in old.uses() if uses is None else uses:
            user.replace_input_with(index, new)
        if not old.is_graph_output():
            return
        graph, producer = old.graph, old.producer()
        assert graph is not None and producer is not None
        if not self.can_replace(old, new):
            copy = self._create("Identity", [new], f"{producer.name}.output", None)
            graph.append(copy)
            new = copy.outputs[0]
        old.name, new.name = new.name, old.name
        new.type = old.type or new.type
        new.shape = new.shape if old.shape is None else old.shape
        for index, output in enumerate(graph.outputs):
            if output is old:
                graph.outputs[index] = new

    def bypass(self, node: ir.Node, value: ir.Value) -> None:
        """Remove a node whose first output equals `value`."""
        self.replace(node.outputs[0], value)
        self.prune(node.outputs[0], keep=value)

    def alias(self, keeper: ir.Node, *absorbed: ir.Node) -> None:
        """Let `keeper` answer to the names of nodes whose work it has taken over."""
        nodes.add_aliases(keeper, [name for node in absorbed for name in (nodes.name_of(node), *nodes.aliases(node))])

    def prune(self, *values: ir.Value | None, keep: ir.Value | None = None) -> None:
        """Remove each value that nothing reads, with everything that only it needed."""
        pending = list(values)
        while pending:
            value = pending.pop()
            if value is None or value is keep or is_read(value):
                continue
            node = value.producer()
            if node is None:
                if value.is_initializer() and value.graph is not None and not value.is_graph_input():
                    del value.graph.initializers[nodes.name_of(value)]
            elif node.graph is not None and not any(is_read(output) for output in node.outputs):
                pending += self.detach(node)

    def detach(self, node: ir.Node) -> list[ir.Value | None]:
        """Take a node out of its graph, and return what it and its subgraphs read."""
        read = list(node.inputs)
        for graph in nodes.subgraphs(node):
            for inner in list(graph):
                read += self.detach(inner)
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)
        assert node.graph is not None
        node.graph.remove(node)
        return read

    def splice(self, node: ir.Node, body: ir.Graph, results: Sequence[ir.Value | None]) -> None:
        """Replace a node by the nodes of `body`, whose `results` stand for its outputs."""
        body.outputs.clear()
        for value in list(body.initializers.values()):
            del body.initializers[nodes.name_of(value)]
            self.model.graph.register_initializer(value)
        inner = list(body)
        body.remove(inner)
        node.prepend(inner)
        for old, new in zip(node.outputs, results, strict=False):
            if new is not None:
                self.replace(old, new)
        self.prune(*self.detach(node))

    def infer(self, node: ir.Node) -> bool:
        """Fill in the types and shapes of a node's outputs. Returns whether anything was learnt."""
        return infer_node(node, self.model.opset_imports)

    def _create(
        self, op: str, inputs: Sequence[ir.Value | None], name: str, attributes: Mapping[str, Any] | None
    ) -> ir.Node:
        node = ir.node(op, inputs, attributes or {}, name=self.node_name(name))
        node.outputs[0].name = self.value_name(f"{node.name}:0")
        self.infer(node)
        return node


def is_read(value: ir.Value) -> bool:
    return value.is_graph_output() or bool(value.uses())


def _store(value: ir.Value, array: np.ndarray | ir.TensorProtocol) -> None:
    tensor = ir.tensor(np.asarray(array)) if isinstance(array, np.ndarray | np.generic) else array
    value.const_value, value.shape, value.type = tensor, ir.Shape(tensor.shape.numpy()), ir.TensorType(tensor.dtype)
