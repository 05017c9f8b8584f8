"""Shape inference."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from workbench.graph.windows import without_ceil_mode


def infer_shapes(model: ir.Model) -> None:
    """Fill in types and shapes, in place. What can't be inferred stays unknown."""
    with without_ceil_mode(model.graph.all_nodes()):
        ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
