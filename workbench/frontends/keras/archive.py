"""Reading `.keras` and `.h5` files without running anything from them."""

from __future__ import annotations

import contextlib
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import keras
from keras.src.legacy.saving import legacy_h5_format, saving_options, saving_utils

from workbench.errors import ModelError, WorkbenchError

_HOLD_CODE = ("Lambda", "__lambda__", "TorchModuleWrapper", "TFSMLayer", "JaxLayer", "FlaxLayer")
_KERAS_2_ONLY = {
    "DepthwiseConv1D": ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint"),
    "DepthwiseConv2D": ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint"),
    "SeparableConv1D": ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint"),
    "SeparableConv2D": ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint"),
    "Conv1DTranspose": ("groups",),
    "Conv2DTranspose": ("groups",),
    "Conv3DTranspose": ("groups",),
    "GRU": ("time_major",),
    "LSTM": ("time_major",),
    "SimpleRNN": ("time_major",),
}
"""Arguments that Keras 2 wrote, although they did nothing at their defaults, and that Keras 3 rejects."""
_MERGES = {"__operators__.add": "Add", "math.add": "Add", "math.multiply": "Multiply", "math.subtract": "Subtract"}
_ACTIVATIONS = {"nn.relu": "relu", "nn.relu6": "relu6", "math.sigmoid": "sigmoid", "math.tanh": "tanh"}


def read_keras(path: Path) -> keras.Model:
    with _reading(path):
        if path.is_dir():
            config = (path / "config.json").read_bytes()
        else:
            with zipfile.ZipFile(path) as archive:
                config = archive.read("config.json")
        _refuse_code(json.loads(config), path)
        # The public loader goes by the suffix, and takes some paths for addresses to download.
        return keras.src.saving.saving_lib.load_model(str(path.resolve()), compile=False, safe_mode=True)


def read_h5(path: Path) -> keras.Model:
    with _reading(path), h5py.File(path, "r") as file:
        if "model_config" not in file.attrs:
            raise ModelError(
                f"{path} holds weights but no model. Build the model, call model.load_weights(path), and pass it."
            )
        config = json.loads(file.attrs["model_config"])
        _refuse_code(config, path)
        for entry in _objects(config):
            _modernize(entry, path)
        with (
            saving_options.keras_option_scope(use_legacy_config=True),
            keras.src.saving.serialization_lib.SafeModeScope(),
        ):
            model = saving_utils.model_from_config(config)
        legacy_h5_format.load_weights_from_hdf5_group(file["model_weights"], model)
        return model


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except WorkbenchError:
        raise
    except (OSError, zipfile.BadZipFile, json.JSONDecodeError) as error:
        raise ModelError(f"{path} is truncated or not a Keras model ({error}). Save or copy it again.") from error
    except Exception as error:  # Keras raises all kinds
        while error.__context__ is not None and "could not be deserialized" in str(error):
            error = error.__context__  # type: ignore[assignment]
        raise ModelError(
            f"Keras 3 can't read {path}: {str(error).partition('Full object config')[0].strip()[:300]} If it has "
            "custom layers, load it yourself: wb.load(keras.saving.load_model(path, custom_objects={...}), ...)."
        ) from error


def _objects(config: Any) -> Iterator[dict[str, Any]]:
    """Every serialized object in a config."""
    if isinstance(config, dict) and "class_name" in config:
        yield config
    for item in config.values() if isinstance(config, dict) else config if isinstance(config, list) else ():
        yield from _objects(item)


def _refuse_code(config: Any, path: Path) -> None:
    for entry in _objects(config):
        if entry["class_name"] in _HOLD_CODE:
            name = entry["config"].get("name", "") if isinstance(entry.get("config"), dict) else ""
            raise ModelError(
                f"{path} has the {entry['class_name'].strip('_')} layer {name!r}, which holds code that loading would "
                "run, so it is not opened. If you trust the file, load it yourself: "
                "wb.load(keras.saving.load_model(path, safe_mode=False), ...)."
            )


def _modernize(entry: dict[str, Any], path: Path) -> None:
    """Edit one layer of a Keras 2 config into a form that Keras 3 reads."""
    kind, config = entry["class_name"], entry.get("config")
    if not isinstance(config, dict):
        return
    if kind == "TFOpLambda" and _as_layer(entry):
        kind = entry["class_name"]
    if kind in ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer") or config.get("time_major"):
        raise ModelError(
            f"{path} has the {kind} layer {config.get('name')!r}, which Keras 3 can't rebuild. Load the file with "
            "Keras 2 (the tf_keras package), call model.export('folder'), and load that SavedModel."
        )
    for key in _KERAS_2_ONLY.get(kind, ()):
        config.pop(key, None)
    if kind == "BatchNormalization" and isinstance(config.get("axis"), list) and len(config["axis"]) == 1:
        config["axis"] = config["axis"][0]
    _without_slashes(entry)


def _as_layer(entry: dict[str, Any]) -> bool:
    """Turn a bare `x + y`, `x * 2` or `tf.nn.relu(x)` of Keras 2 into the layer that does the same, if there is one."""
    function, calls = entry["config"].get("function"), entry.get("inbound_nodes", ())
    if len(calls) != 1 or not isinstance(calls[0][0], str):
        return False
    *first, options = calls[0]
    operands = [first[2] if first[0] == "_CONSTANT_VALUE" else first, *([options["y"]] if "y" in options else [])]
    tensors = [each for each in operands if isinstance(each, list) and each and isinstance(each[0], str)]
    numbers = [each for each in operands if isinstance(each, int | float)]
    config: dict[str, Any]
    if function in _ACTIVATIONS and options.keys() <= {"name"}:
        kind, config = "Activation", {"activation": _ACTIVATIONS[function]}
    elif function in _MERGES and len(tensors) == 2:
        kind, config = _MERGES[function], {}
    elif function in _MERGES and len(tensors) == len(numbers) == 1:
        sign = 1 if operands[0] is tensors[0] else -1
        terms = {"Add": (1, numbers[0]), "Multiply": (numbers[0], 0), "Subtract": (sign, -sign * numbers[0])}
        scale, offset = terms[_MERGES[function]]
        kind, config = "Rescaling", {"scale": scale, "offset": offset}
    else:
        return False
    entry.update(class_name=kind, inbound_nodes=[[[*tensor, {}] for tensor in tensors]])
    entry["config"] = {"name": entry["config"]["name"], **config}
    return True


def _without_slashes(entry: dict[str, Any]) -> None:
    """Keras 3 forbids `/` in names. A dot means the same to a recipe: a scope."""

    def renamed(value: Any) -> Any:
        if isinstance(value, list):
            return [renamed(item) for item in value]
        return value.replace("/", ".") if isinstance(value, str) else value

    for holder in (entry, entry["config"]):
        for key in holder.keys() & {"name", "inbound_nodes", "input_layers", "output_layers"}:
            holder[key] = renamed(holder[key])
