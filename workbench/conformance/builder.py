"""`Op`: what a suite's function builds one case's model with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from workbench.errors import ModelError, did_you_mean
from workbench.graph.nodes import NameBook

OPSET = 21
OUTPUT = "output"


class Op:
    """One case's graph. The last node's result is its output. `random`, `input` and `node` are public."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._names = NameBook()
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._feed: dict[str, np.ndarray] = {}

    def random(self, shape: Sequence[int], low: float = -1, high: float = 1) -> np.ndarray:
        """Uniform float32 values, which are the same whenever this case is built."""
        return self._rng.uniform(low, high, tuple(shape)).astype(np.float32)

    def input(self, shape: Sequence[int], low: float = -1, high: float = 1) -> np.ndarray:
        """Random values that the model takes as an input, wherever this very array is given to `node`."""
        array = self._feed[f"input{len(self._feed) or ''}"] = self.random(shape, low, high)
        return array

    def node(self, op_type: str, *operands: Any, **attributes: Any) -> str:
        """Add an ONNX node. An operand is an `input`, an earlier node, None for one left out, or else a constant."""
        if not onnx.defs.has(op_type, OPSET):
            known = {schema.name for schema in onnx.defs.get_all_schemas()}
            raise ModelError(f"ONNX's opset {OPSET} has no op {op_type!r}.{did_you_mean(op_type, known)}")
        name = self._names.claim(op_type.lower())
        self._nodes.append(helper.make_node(op_type, list(map(self._operand, operands)), [name], name, **attributes))
        return name

    def _operand(self, operand: Any) -> str:
        if operand is None or isinstance(operand, str):
            return operand or ""
        if name := next((name for name, array in self._feed.items() if array is operand), None):
            return name
        array = np.asarray(operand)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self._constants.append(numpy_helper.from_array(array, self._names.claim("constant")))
        return self._constants[-1].name


def finish(op: Op) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """The model and its feed."""
    if not op._feed or not op._nodes:
        raise ModelError("A case needs an input and a node: call op.input(shape), and pass the result to op.node().")
    read = {name for node in op._nodes for name in node.input}
    if unread := [name for name in op._feed if name not in read]:
        raise ModelError(
            f"No node reads {unread[0]!r}. Give op.node() the very array that op.input() returned: "
            "a copy or a view of it counts as a constant."
        )
    op._nodes[-1].output[0] = OUTPUT
    inputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x.shape) for name, x in op._feed.items()]
    output = helper.make_tensor_value_info(OUTPUT, onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(op._nodes, "case", inputs, [output], op._constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10), op._feed
