"""Making and changing `.tflite` files through LiteRT's schema."""

import copy

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema


def unpack(content):
    return schema.ModelT.InitFromPackedBuf(content, 0)


def pack(model):
    builder = flatbuffers.Builder(0)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def tensor(shape, dtype="float32", scale=None, zero_point=0, data=None):
    """A tensor for `one_op`, with its constant data if it has any."""
    made = schema.TensorT(shape=list(shape), type=getattr(schema.TensorType, dtype.upper()))
    if scale is not None:
        scale = np.ravel(scale)
        made.quantization = schema.QuantizationParametersT(scale=scale.tolist(), zeroPoint=[zero_point] * len(scale))
    return made, data


def constant(data, **quantization):
    return tensor(data.shape, data.dtype.name, data=data, **quantization)


def one_op(kind, inputs, output, options=None):
    code = getattr(schema.BuiltinOperator, kind)
    buffers, tensors = [schema.BufferT()], []
    for index, (made, data) in enumerate([*inputs, output]):
        buffers.append(schema.BufferT(data=None if data is None else np.frombuffer(data.tobytes(), np.uint8)))
        made.name, made.buffer = f"t{index}", index + 1
        tensors.append(made)
    op = schema.OperatorT(inputs=list(range(len(inputs))), outputs=[len(inputs)], builtinOptions=options)
    if options is not None:
        op.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
    fed = [index for index, (_, data) in enumerate(inputs) if data is None]
    graph = schema.SubGraphT(tensors=tensors, inputs=fed, outputs=op.outputs, operators=[op])
    codes = [schema.OperatorCodeT(builtinCode=code, deprecatedBuiltinCode=min(code, 127))]
    return schema.ModelT(version=3, operatorCodes=codes, subgraphs=[graph], buffers=buffers)


def each_op_alone(content):
    """For each operator: a file of that one, and a file that computes its inputs from the model's."""
    model = unpack(content)
    model.signatureDefs = None
    graph = model.subgraphs[0]

    def with_graph(operators, inputs, outputs):
        cut = copy.copy(model)
        cut.subgraphs = [schema.SubGraphT(graph.tensors, inputs, outputs, operators)]
        return pack(cut)

    for index, op in enumerate(graph.operators):
        fed = [i for i in dict.fromkeys(op.inputs) if i >= 0 and model.buffers[graph.tensors[i].buffer].data is None]
        yield with_graph([op], fed, op.outputs), with_graph(graph.operators[:index], graph.inputs, fed)


def with_float_weights(content):
    """A hybrid file with its int8 weights multiplied out, so that LiteRT computes it in float."""
    model = unpack(content)
    for item in model.subgraphs[0].tensors:
        if item.type == schema.TensorType.INT8:
            shape = [-1 if axis == item.quantization.quantizedDimension else 1 for axis in range(len(item.shape))]
            buffer = model.buffers[item.buffer]
            weights = buffer.data.view(np.int8).reshape(item.shape) * item.quantization.scale.reshape(shape)
            buffer.data, item.type, item.quantization = weights.ravel().view(np.uint8), schema.TensorType.FLOAT32, None
    return pack(model)
