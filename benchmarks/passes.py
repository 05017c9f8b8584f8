"""How the pass pipeline scales with the size of the graph, and how much weight memory a trace holds.

python -m benchmarks.passes
"""

import time

import numpy as np
import onnx
from onnx import helper

from workbench.frontends.from_onnx import load_proto
from workbench.graph.model import Model
from workbench.passes import Trace, prepare

CHANNELS = 8
BLOCK = """
    p{i} = Pad(x{i}, pads)
    f{i} = Transpose<perm=[0,3,1,2]>(p{i})
    c{i} = Conv(f{i}, w{i})
    n{i} = BatchNormalization(c{i}, ones, ones, ones, ones)
    l{i} = Transpose<perm=[0,2,3,1]>(n{i})
    k{i} = Neg(ones)
    m{i} = Mul(l{i}, k{i})
    d{i} = Div(m{i}, root2)
    e{i} = Erf(d{i})
    a{i} = Add(e{i}, one)
    g{i} = Mul(m{i}, a{i})
    h{i} = Mul(g{i}, half)
    s{i} = Shape(h{i})
    t{i} = Flatten(h{i})
    u{i} = Reshape(t{i}, s{i})
    i{i} = Identity(u{i})
    r{i} = Add(i{i}, x{i})
    o{i} = Relu(r{i})
    dead{i} = Abs(o{i})
    x{j} = Dropout(o{i})
"""
"""Twenty nodes of a channels-last residual network, in which most passes find work."""


def network(node_count: int) -> Model:
    blocks = node_count // 20
    shape = f"float[N,8,8,{CHANNELS}]"
    body = "".join(BLOCK.format(i=i, j=i + 1) for i in range(blocks))
    graph = onnx.parser.parse_graph(f"network ({shape} x0) => ({shape} x{blocks}) {{ {body} }}")
    rng = np.random.default_rng(0)
    floats = {"ones": np.ones(CHANNELS), "root2": np.sqrt(2), "one": 1, "half": 0.5}
    floats |= {f"w{i}": rng.standard_normal((CHANNELS, CHANNELS, 3, 3)) for i in range(blocks)}
    arrays = {name: np.asarray(value, np.float32) for name, value in floats.items()}
    arrays["pads"] = np.array([0, 1, 1, 0] * 2)
    graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    return load_proto(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10))


def seconds(model: Model) -> float:
    start = time.process_time()
    prepare(model)
    return time.process_time() - start


def held_bytes(trace: Trace) -> int:
    models = (trace.source, *(step.after for step in trace))
    tensors = {id(v.const_value): v.const_value for model in models for v in model.values.values()}
    return sum(tensor.nbytes for tensor in tensors.values() if tensor is not None)


def main() -> None:
    times = {}
    for count in (1_000, 10_000):
        model = network(count)
        times[count] = min(seconds(model) for _ in range(3))
        print(f"{count:,} nodes: {times[count]:.2f} s")
    print(f"ratio: {times[10_000] / times[1_000]:.1f} (target: at most 15)")
    trace = prepare(network(1_000))
    changed = sum(bool(step.rewrites) for step in trace)
    print(f"weights held by a trace of {changed} changed graphs: {held_bytes(trace) / trace.source.weight_bytes:.1f}×")


if __name__ == "__main__":
    main()
