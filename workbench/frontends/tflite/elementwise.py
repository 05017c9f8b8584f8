"""Ops that treat every element alike, and so work in either layout."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from workbench.frontends.tflite.builder import Builder, Converter, Held, Unsupported
from workbench.frontends.tflite.flatbuffer import Operator

Formula = Callable[..., ir.Value]
"""Takes the builder, the operator and the operator's inputs as values."""

_SAME_OP = {
    "ABS": "Abs",
    "ADD": "Add",
    "BITWISE_XOR": "BitwiseXor",
    "CEIL": "Ceil",
    "COS": "Cos",
    "DIV": "Div",
    "ELU": "Elu",
    "EQUAL": "Equal",
    "EXP": "Exp",
    "FLOOR": "Floor",
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual",
    "HARD_SWISH": "HardSwish",
    "LESS": "Less",
    "LESS_EQUAL": "LessOrEqual",
    "LOG": "Log",
    "LOGICAL_AND": "And",
    "LOGICAL_NOT": "Not",
    "LOGICAL_OR": "Or",
    "LOGISTIC": "Sigmoid",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "MUL": "Mul",
    "NEG": "Neg",
    "POW": "Pow",
    "PRELU": "PRelu",
    "RELU": "Relu",
    "ROUND": "Round",
    "SELECT_V2": "Where",
    "SIGN": "Sign",
    "SIN": "Sin",
    "SQRT": "Sqrt",
    "SUB": "Sub",
    "TANH": "Tanh",
}


def _plain(op_type: str, b: Builder, op: Operator, *values: ir.Value) -> ir.Value:
    return b.emit(op_type, *values)


def _clip(low: int, high: int, b: Builder, op: Operator, x: ir.Value) -> ir.Value:
    return b.emit("Clip", x, *(b.constant(bound, op.outputs[0].real_dtype) for bound in (low, high)))


def _square(b: Builder, op: Operator, x: ir.Value) -> ir.Value:
    return b.emit("Mul", x, x)


def _floor_div(b: Builder, op: Operator, x: ir.Value, y: ir.Value) -> ir.Value:
    if op.outputs[0].real_dtype.kind == "f":
        return b.emit("Floor", b.emit("Div", x, y))
    return b.emit("Div", b.emit("Sub", x, b.emit("Mod", x, y)), y)


def _floor_mod(b: Builder, op: Operator, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.emit("Sub", x, b.emit("Mul", _floor_div(b, op, x, y), y))


def _cast(b: Builder, op: Operator, x: ir.Value) -> ir.Value:
    if any(tensor.grid for tensor in (*op.inputs, *op.outputs)):
        raise Unsupported("it casts the raw integers of a quantized tensor")
    return b.cast(x, op.outputs[0])


def _select(b: Builder, op: Operator, *values: ir.Value) -> ir.Value:
    if op.inputs[0].rank == 1 < op.inputs[1].rank:
        raise Unsupported("its condition picks whole rows")
    return b.emit("Where", *values)


def _zeros_like(b: Builder, op: Operator, x: ir.Value) -> ir.Value:
    return b.emit("ConstantOfShape", b.emit("Shape", x), value=ir.tensor(np.zeros(1, op.outputs[0].real_dtype)))


FORMULAS: dict[str, Formula] = {
    **{kind: partial(_plain, op_type) for kind, op_type in _SAME_OP.items()},
    "RELU6": partial(_clip, 0, 6),
    "RELU_N1_TO_1": partial(_clip, -1, 1),
    "RELU_0_TO_1": partial(_clip, 0, 1),
    "LEAKY_RELU": lambda b, op, x: b.emit("LeakyRelu", x, alpha=float(op.option("alpha"))),
    "GELU": lambda b, op, x: b.emit("Gelu", x, approximate="tanh" if op.option("approximate") else "none"),
    "RSQRT": lambda b, op, x: b.emit("Reciprocal", b.emit("Sqrt", x)),
    "SQUARE": _square,
    "SQUARED_DIFFERENCE": lambda b, op, x, y: _square(b, op, b.emit("Sub", x, y)),
    "NOT_EQUAL": lambda b, op, x, y: b.emit("Not", b.emit("Equal", x, y)),
    "ADD_N": lambda b, op, *values: reduce(partial(b.emit, "Add"), values),
    "FLOOR_DIV": _floor_div,
    "FLOOR_MOD": _floor_mod,
    "CAST": _cast,
    "SELECT": _select,
    "ZEROS_LIKE": _zeros_like,
}


def _convert(formula: Formula, b: Builder, op: Operator) -> Held:
    values, first = b.read_broadcast(op)
    return Held(formula(b, op, *values), first)


def _change_of_type(b: Builder, op: Operator) -> Held:
    """Every value already stands for real numbers, and each output is rounded onto its own grid afterwards."""
    source, result = op.inputs[0], op.outputs[0]
    x = b.read(source, b.is_first(source))
    return Held(x if source.real_dtype == result.real_dtype else b.cast(x, result), b.is_first(source))


CONVERTERS: dict[str, Converter] = {
    **{kind: partial(_convert, formula) for kind, formula in FORMULAS.items()},
    "QUANTIZE": _change_of_type,
    "DEQUANTIZE": _change_of_type,
}
