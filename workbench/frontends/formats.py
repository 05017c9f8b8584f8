"""Which kind of model a path holds. The content decides; the suffix speaks only for a damaged file."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Literal

from workbench.errors import ModelError

Format = Literal["onnx", "tflite", "pt2", "keras", "h5", "saved_model"]

_BY_SUFFIX: dict[str, Format] = {".tflite": "tflite", ".pt2": "pt2", ".keras": "keras", ".h5": "h5", ".hdf5": "h5"}
_PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".joblib")
_PICKLE_PROTOCOLS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def is_tflite(content: bytes) -> bool:
    return content[4:8] == b"TFL3"


def identify(path: Path) -> Format:
    """The format, found without running or unpickling anything. Formats that can't be read safely are refused."""
    if path.is_dir():
        return _identify_folder(path)
    try:
        with path.open("rb") as file:
            head = file.read(16)
    except OSError as error:
        raise ModelError(f"Can't read the model {path}: {error.strerror}.") from error
    suffix = path.suffix.lower()
    if is_tflite(head):
        return "tflite"
    if head.startswith(b"\x89HDF"):
        return "h5"
    if path.name == "saved_model.pb":
        return "saved_model"
    members = _zip_members(path) if head.startswith(b"PK") else []
    if "config.json" in members:
        return "keras"
    if any(name.endswith(("archive_format", "serialized_exported_program.json")) for name in members):
        return "pt2"
    if head.startswith(b"\x08") or head.startswith(b"version https://"):
        return "onnx"  # its reader also knows a Git LFS pointer
    if head.startswith(_PICKLE_PROTOCOLS) or suffix in _PICKLE_SUFFIXES or any(n.endswith(".pkl") for n in members):
        raise ModelError(
            f"{path} is a pickled checkpoint, and unpickling can run any code, so it is not opened. If you trust it, "
            "load it yourself and pass the module: model.load_state_dict(torch.load(path)), or "
            "model = torch.load(path, weights_only=False); then wb.load(model, data). Or use torch.export.save."
        )
    if suffix == ".safetensors":
        raise ModelError(f"{path} holds weights but no model. Build the model, load the weights, and pass the model.")
    return _BY_SUFFIX.get(suffix, "onnx")


def _identify_folder(path: Path) -> Format:
    if (path / "saved_model.pb").is_file():
        return "saved_model"
    if (path / "config.json").is_file() and (path / "model.weights.h5").is_file():
        return "keras"
    raise ModelError(
        f"Can't read the model {path}: it is a folder, and no SavedModel, which has a saved_model.pb. "
        "Give the path of the model file."
    )


def _zip_members(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except zipfile.BadZipFile:
        return []
