"""The TFLite graph → the bytes of a `.tflite` file."""

from __future__ import annotations

import re
from typing import Any

import flatbuffers
import numpy as np
import onnx_ir as ir
from ai_edge_litert import schema_py_generated as schema

from workbench.errors import ModelError
from workbench.graph import nodes
from workbench.npu.tensors import data_index, options_of, quant_of, shape_of

ALIGNMENT = 16
_LARGEST_FILE = 2**31 - 2**24

_OPERATORS: dict[str, tuple[str | None, int, int]] = {
    # The options table, and the operator's version on int8 and on int16.
    "ADD": ("Add", 2, 4), "AVERAGE_POOL_2D": ("Pool2D", 2, 3), "BATCH_MATMUL": ("BatchMatMul", 2, 3),
    "CONCATENATION": ("Concatenation", 2, 3), "CONV_2D": ("Conv2D", 3, 4),
    "DEPTHWISE_CONV_2D": ("DepthwiseConv2D", 3, 5),
    "DEQUANTIZE": (None, 2, 3), "DIV": ("Div", 1, 1), "FULLY_CONNECTED": ("FullyConnected", 4, 7),
    "GATHER": ("Gather", 2, 4), "GELU": ("Gelu", 2, 2), "LEAKY_RELU": ("LeakyRelu", 2, 2), "LOGISTIC": (None, 2, 3),
    "MAXIMUM": (None, 2, 4), "MAX_POOL_2D": ("Pool2D", 2, 3), "MEAN": ("Reducer", 2, 3), "MINIMUM": (None, 2, 4),
    "MIRROR_PAD": ("MirrorPad", 2, 3), "MUL": ("Mul", 2, 4), "PAD": (None, 2, 3), "PADV2": (None, 2, 3),
    "QUANTIZE": (None, 1, 2), "REDUCE_MAX": ("Reducer", 2, 3), "RELU": (None, 2, 3), "RELU6": (None, 2, 3),
    "RESIZE_BILINEAR": ("ResizeBilinear", 3, 4), "RESIZE_NEAREST_NEIGHBOR": ("ResizeNearestNeighbor", 3, 4),
    "SLICE": (None, 2, 4), "SOFTMAX": ("Softmax", 2, 3), "SPLIT_V": ("SplitV", 2, 2),
    "STRIDED_SLICE": ("StridedSlice", 2, 2), "SUB": ("Sub", 2, 5), "SUM": ("Reducer", 2, 2), "TANH": (None, 2, 3),
    "TRANSPOSE": (None, 2, 5), "TRANSPOSE_CONV": ("TransposeConv", 4, 4),
}  # fmt: skip
_ENUMS = {
    "padding": schema.Padding,
    "fusedActivationFunction": schema.ActivationFunctionType,
    "mode": schema.MirrorPadMode,
}


class _AlignedBuffer(schema.BufferT):
    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(ALIGNMENT, len(self.data))
        return super().Pack(builder)


def tensor_names(graph: ir.Graph) -> dict[ir.Value, str]:
    """Unique names in plain ASCII, which Vela's reports can quote. An operator's output is named after it."""
    ends = dict.fromkeys((*graph.inputs, *graph.outputs))
    wanted = {value: nodes.name_of(value) for value in ends}
    wanted |= {output: nodes.name_of(node) for node in graph for output in node.outputs if output not in ends}
    wanted |= {value: name for name, value in graph.initializers.items()}
    book = nodes.NameBook()
    return {value: book.claim(re.sub(r"[^\w./:-]", "_", name, flags=re.ASCII)) for value, name in wanted.items()}


def write_tflite(graph: ir.Graph) -> bytes:
    model, subgraph = schema.ModelT(), schema.SubGraphT()
    model.version, model.description, model.subgraphs, model.buffers = (
        3,
        "Quant Workbench",
        [subgraph],
        [schema.BufferT()],
    )
    names = tensor_names(graph)
    indices: dict[ir.Value | None, int] = {value: index for index, value in enumerate(names)}
    subgraph.name = "main"
    subgraph.tensors = [_tensor(value, name, model.buffers) for value, name in names.items()]
    subgraph.inputs, subgraph.outputs = ([indices[value] for value in ends] for ends in (graph.inputs, graph.outputs))

    codes: dict[tuple[str, int], int] = {}
    subgraph.operators = [_operator(node, indices, codes) for node in graph]
    model.operatorCodes = [schema.OperatorCodeT() for _ in codes]
    for code, (op, version) in zip(model.operatorCodes, codes, strict=True):
        code.builtinCode, code.version = getattr(schema.BuiltinOperator, op), version
        code.deprecatedBuiltinCode = min(code.builtinCode, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)

    size = sum(len(buffer.data) for buffer in model.buffers[1:])
    if size > _LARGEST_FILE:
        raise ModelError(f"The model's constants take {size:,} bytes, and a .tflite file holds under 2 GiB.")
    builder = flatbuffers.Builder(size + 2**20)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _tensor(value: ir.Value, name: str, buffers: list[Any]) -> Any:
    assert value.dtype is not None
    tensor = schema.TensorT()
    tensor.name, tensor.shape, tensor.hasRank = name, list(shape_of(value)), True
    tensor.type = getattr(schema.TensorType, value.dtype.numpy().name.upper())
    if (array := nodes.constant(value)) is not None:
        tensor.buffer = len(buffers)
        buffers.append(_AlignedBuffer())
        buffers[-1].data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if (quant := quant_of(value)) is not None:
        tensor.quantization = schema.QuantizationParametersT()
        tensor.quantization.scale = np.array(quant.scales, np.float32)
        tensor.quantization.zeroPoint = np.full(len(quant.scales), quant.zero_point, np.int64)
        tensor.quantization.quantizedDimension = quant.axis
    return tensor


def _operator(node: ir.Node, indices: dict[ir.Value | None, int], codes: dict[tuple[str, int], int]) -> Any:
    table, *versions = _OPERATORS.get(node.op_type, (None, 1, 1))
    quant = quant_of(node.inputs[data_index(node)])
    operator = schema.OperatorT()
    operator.opcodeIndex = codes.setdefault((node.op_type, versions[quant.bits == 16] if quant else 1), len(codes))
    operator.inputs, operator.outputs = ([indices[value] for value in side] for side in (node.inputs, node.outputs))
    if table is not None:
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
        options = operator.builtinOptions = getattr(schema, f"{table}OptionsT")()
        if table in ("Add", "Sub"):
            options.potScaleInt16 = False
        for name, value in options_of(node).items():
            assert hasattr(options, name), f"{node.op_type} has no option {name}"
            setattr(options, name, getattr(_ENUMS[name], value) if name in _ENUMS else value)
    return operator


def constant_bytes(content: bytes) -> int:
    """The bytes of weights and tables in a file, on the NPU and the CPU, without the NPU's command streams."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    subgraph = model.subgraphs[0]
    buffers = set()
    for operator in subgraph.operators or ():
        is_npu = model.operatorCodes[operator.opcodeIndex].customCode == b"ethos-u"
        buffers |= {subgraph.tensors[index].buffer for index in operator.inputs[int(is_npu) :] if index >= 0}
    return sum(len(data) for index in buffers if (data := model.buffers[index].data) is not None)
