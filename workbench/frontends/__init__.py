"""Model files and framework objects → Model."""

from __future__ import annotations

import os
from pathlib import Path

import onnx
import onnx_ir as ir

from workbench.errors import ModelError
from workbench.frontends import from_onnx
from workbench.frontends.from_onnx import InputShapes
from workbench.graph.model import Model


def load_model(source: object, input_shapes: InputShapes | None = None, example: object = None) -> Model:
    """Read `source`, which is left as it was.

    `example` is the first batch of the user's data, as arrays, for frameworks that must trace their model.
    """
    if isinstance(source, Model):
        return source if input_shapes is None else from_onnx.adopt(source.clone(), source.name, input_shapes)
    if isinstance(source, ir.Model):
        source = Model(source).to_proto()
    if isinstance(source, onnx.ModelProto):
        return from_onnx.load_proto(source, input_shapes)
    if isinstance(source, bytes | bytearray | memoryview):
        return from_onnx.load_bytes(bytes(source), input_shapes)
    if isinstance(source, str | os.PathLike):
        return from_onnx.load_file(Path(source).expanduser(), input_shapes)
    raise ModelError(f"Can't load a model from a {type(source).__name__}. Pass a path, bytes or an ONNX proto.")
