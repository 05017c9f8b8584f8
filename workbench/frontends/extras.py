"""The optional frameworks."""

from __future__ import annotations

import importlib.util
import sys

from workbench.errors import ModelError

_MODULES = {"torch": ("torch",), "keras": ("tensorflow", "keras", "tf2onnx")}


def require(extra: str, purpose: str) -> None:
    """Raise an error with the install command unless the extra is installed. Nothing is imported."""
    for module in _MODULES[extra]:
        if sys.modules.get(module) is None and not _is_installed(module):
            raise ModelError(
                f"{purpose} needs {module}, which is not installed. Run: pip install 'quant-workbench[{extra}]'"
            )


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def is_instance(value: object, module: str, class_name: str) -> bool:
    """`isinstance` without an import: if the framework is not loaded, `value` is not one of its objects."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))
