"""How each ONNX op becomes TFLite operators, as a table."""

from __future__ import annotations

from collections.abc import Callable

from workbench.graph.layers import Layer
from workbench.npu.ops import dense, elementwise, movement, quantizers, resize, windows
from workbench.npu.translator import Translator

TRANSLATIONS: dict[str, Callable[[Translator, Layer], None]] = {
    **dense.TRANSLATIONS,
    **elementwise.TRANSLATIONS,
    **movement.TRANSLATIONS,
    **quantizers.TRANSLATIONS,
    **resize.TRANSLATIONS,
    **windows.TRANSLATIONS,
}
