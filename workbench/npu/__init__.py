"""From a Q/DQ model to a `.tflite` file and an Ethos-U binary, with the cost of each layer."""

from workbench.npu.compiled import Compiled
from workbench.npu.compiler import compile_model
from workbench.npu.lowering import Lowered, lower
from workbench.npu.placement import Placement, legality

__all__ = ["Compiled", "Lowered", "Placement", "compile_model", "legality", "lower"]
