"""Running one file in LiteRT and, through our reader, in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from ai_edge_litert.interpreter import Interpreter, OpResolverType


def run_litert(content, inputs):
    """Real numbers in and out. Also gives each output's step, 0 for a float one."""
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    for detail, values in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.resize_tensor_input(detail["index"], values.shape)
    interpreter.allocate_tensors()
    for detail, values in zip(interpreter.get_input_details(), inputs, strict=True):
        scale, zero_point = detail["quantization"]
        if scale:
            limits = np.iinfo(detail["dtype"])
            values = np.clip(np.rint(values / np.float32(scale)) + zero_point, limits.min, limits.max)
        interpreter.set_tensor(detail["index"], np.asarray(values, detail["dtype"]))
    interpreter.invoke()
    results = {}
    for detail in interpreter.get_output_details():
        values, (scale, zero_point) = interpreter.get_tensor(detail["index"]), detail["quantization"]
        results[detail["name"]] = ((values.astype(np.float32) - zero_point) * scale if scale else values), scale
    return results


def run_onnx(model, inputs):
    proto = model.to_proto()
    onnx.checker.check_model(proto, full_check=True)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    outputs = session.run(
        None, {value.name: np.asarray(array) for value, array in zip(model.inputs, inputs, strict=True)}
    )
    return {value.name: array for value, array in zip(model.outputs, outputs, strict=True)}


def assert_matches_litert(model, content, inputs, steps=0):
    """Float outputs agree to 1e-4, and quantized ones to `steps` steps."""
    ours, theirs = run_onnx(model, inputs), run_litert(content, inputs)
    assert list(ours) == list(theirs)
    for name, (expected, step) in theirs.items():
        assert (ours[name].shape, ours[name].dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(ours[name], expected, rtol=1e-4, atol=(steps + 0.01) * step if step else 1e-4)


def inner_transposes(model):
    """Transposes with a weighted layer both before and after them."""

    def reaches_weights(start, neighbours):
        seen, pending = set(), [start]
        while pending:
            fresh = set(neighbours(pending.pop())) - seen
            seen |= fresh
            pending += fresh
        return any(node.op_type in ("Conv", "ConvTranspose", "Gemm") for node in seen)

    return [
        node.name
        for node in model.graph
        if node.op_type == "Transpose"
        and reaches_weights(node, lambda n: n.predecessors())
        and reaches_weights(node, lambda n: n.successors())
    ]
