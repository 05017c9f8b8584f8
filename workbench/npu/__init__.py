"""From a Q/DQ model to a `.tflite` file and an Ethos-U binary, with the cost of each layer."""

from workbench.npu.lowering import Lowered, lower

__all__ = ["Lowered", "lower"]
