"""Shape inference."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass


def infer_shapes(model: ir.Model) -> None:
    """Fill in types and shapes, in place. What can't be inferred stays unknown."""
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
