"""Parameter sweeps of single ops, which show that the float model, the Q/DQ model and the `.tflite` file agree."""

from workbench.conformance.references import TensorFlow
from workbench.conformance.runner import run
from workbench.conformance.suite import Expected, Suite
from workbench.conformance.suites import SUITES

__all__ = ["SUITES", "Expected", "Suite", "TensorFlow", "run"]
