"""A residual network of any length, with its layers in scopes or flat."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

WIDTH = 8
ODD_NAME = "</script><b>bold"


def residual_blocks(count, scoped=True, first_name=None):
    """Blocks of five nodes. Each reads `gate`, as a transformer's blocks read the attention mask."""
    random = np.random.default_rng(0)
    nodes, weights, x = [], [], "x"

    def add(op, name, *inputs):
        nodes.append(helper.make_node(op, inputs, [f"{name}:0"], name if scoped else f"n{len(nodes)}"))
        return f"{name}:0"

    def dense(name, source):
        weights.append(numpy_helper.from_array(random.normal(0, 0.1, (WIDTH, WIDTH)).astype("f"), f"{name}:w"))
        return add("Gemm", name, source, f"{name}:w")

    for index in range(count):
        scope = f"stage{index // 50}.block{index % 50}" if count > 50 else f"block{index}"
        hidden = add("Relu", f"{scope}.relu", dense(f"{scope}.up", x))
        x = add("Add", f"{scope}.add", x, add("Mul", f"{scope}.gate", dense(f"{scope}.down", hidden), "gate"))
    nodes[0].name = first_name or nodes[0].name
    ends = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", WIDTH]) for name in ("x", "gate", x)]
    graph = helper.make_graph(nodes, "blocks", ends[:2], ends[2:], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def block_samples(count=16):
    random = np.random.default_rng(1)
    return {name: random.uniform(0, 1, (count, WIDTH)).astype("f") for name in ("x", "gate")}
