"""Copies of a float model with other constants."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from workbench.graph import nodes
from workbench.graph.layers import Layer
from workbench.graph.model import Model
from workbench.graph.nodes import name_of

Slot = tuple[str, int]
"""A node's name, and the index of one of its inputs."""


def bias_slot(layer: Layer) -> Slot:
    node, index = layer.bias_slot or (layer.node, 2)
    return name_of(node), index


def owns_weights(model: Model, layer: Layer) -> bool:
    """Whether the layer runs in the main graph, on stored weights that nothing else reads."""
    value = layer.weight
    if value is None or layer.kind == "Embedding" or layer.node.graph is not model.graph:
        return False
    weights = nodes.constant(value)
    if weights is None or not weights.size or weights.dtype != np.float32:
        return False
    return len(value.uses()) == 1 and not value.is_graph_output()


class Editor:
    """Edits a clone, in which nodes and values have the same names."""

    def __init__(self, model: Model) -> None:
        self._name, self._clone = model.name, model.clone()
        self.nodes = {name_of(node): node for node in self._clone.graph}
        self._node_names = nodes.NameBook(node.name for node in model.graph.all_nodes())
        self._value_names = nodes.NameBook(model.values)

    def set_constant(self, slot: Slot, array: np.ndarray) -> None:
        """Other readers of the old constant keep it."""
        node, index = self.nodes[slot[0]], slot[1]
        value, array = nodes.input_of(node, index), np.asarray(array, np.float32)
        if value is not None and value.is_initializer() and len(value.uses()) == 1 and not value.is_graph_output():
            value.const_value = ir.tensor(array, name=value.name)
            return
        node.resize_inputs(max(len(node.inputs), index + 1))
        node.replace_input_with(index, self._stored(f"{node.name}/constant{index}", array))

    def follow(self, value: ir.Value, op: str, array: np.ndarray, name: str, readers: list[ir.Node]) -> str:
        """Let `readers` read `op(value, array)` under the name that `value` has now. Returns the new node's name."""
        producer, name = value.producer(), self._node_names.claim(name)
        assert producer is not None
        node = self.nodes[name] = ir.node(op, [value, self._stored(f"{name}/constant", array)], name=name)
        result, old_name = node.outputs[0], value.name
        value.name = self._value_names.claim(f"{name}/input")
        result.name, result.type, result.shape = old_name, value.type, value.shape
        for use in [use for use in value.uses() if use.node in readers]:
            use.node.replace_input_with(use.idx, result)
        outputs = self._clone.graph.outputs
        for index in [index for index, output in enumerate(outputs) if output is value]:
            outputs[index] = result
        producer.append(node)
        return name

    def finish(self) -> Model:
        return Model(self._clone, self._name)

    def _stored(self, name: str, array: np.ndarray) -> ir.Value:
        tensor = ir.tensor(array)
        value = ir.val(self._value_names.claim(name), tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self._clone.graph.register_initializer(value)
        return value
