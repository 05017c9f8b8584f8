"""What users pass as data, as plain arrays: files opened, tensors converted, labels told from inputs."""

from __future__ import annotations

import itertools
import os
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench import files
from workbench.errors import DataError, did_you_mean

Preprocess = Callable[[Any], Any]
LABELS = "labels"
_EXAMPLE_ROWS = 2


class Labelled(NamedTuple):
    samples: np.ndarray
    labels: np.ndarray


class NpyFile:
    """The samples of a `.npy` file, mapped only while a slice is read, so that memory does not grow with the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.shape: tuple[int, ...] = np.load(path, mmap_mode="r").shape

    def __getitem__(self, rows: slice | tuple[()]) -> np.ndarray:
        return np.array(np.load(self.path, mmap_mode="r")[rows])


def open_data(source: Any, preprocess: Preprocess | None = None) -> Any:
    """An array, a dict or tuple of arrays, or an iterable of such batches."""
    if isinstance(source, str | os.PathLike):
        path = files.as_path(source)
        if path.is_dir():
            from workbench.data.images import image_folder

            return image_folder(path, preprocess)
        source = _open_file(path)
    elif isinstance(source, Sized) and not isinstance(source, Iterable) and hasattr(source, "__getitem__"):
        source = source if is_array(source) else map(source.__getitem__, range(len(source)))  # a torch Dataset
    if preprocess is None:
        return source
    if not callable(preprocess):
        raise DataError(f"preprocess= takes a function from one sample to what the model takes, not {preprocess!r}.")
    if isinstance(source, Labelled):
        source = zip(*source, strict=True)
    if isinstance(source, Mapping):
        return preprocess({name: _own(to_arrays(value)) for name, value in source.items()})
    return (_preprocessed(item, preprocess) for item in (to_arrays(source) if is_array(source) else source))


def peek(data: Any) -> tuple[Any, Any]:
    """The first batch of opened data, as arrays, and data that still has it."""
    if is_one_batch(data, inputs=len(data) if isinstance(data, tuple) else 1):
        return _first_rows(to_arrays(data, lazy=True)), data
    items = iter(data)
    first = list(itertools.islice(items, 1))
    if not first:
        raise no_samples()
    return to_arrays(first[0]), data if isinstance(data, list) else itertools.chain(first, items)


def no_samples() -> DataError:
    return DataError("The data is empty: it has no samples. If it is a generator, it may have been used up already.")


def is_array(item: object) -> bool:
    if isinstance(item, list | tuple):
        return _is_nested(item)
    return isinstance(item, NpyFile | Number) or hasattr(item, "__array__")


def is_one_batch(data: object, inputs: int) -> bool:
    """Whether `data` holds all samples at once, as opposed to being an iterable of batches."""
    if is_array(data) or isinstance(data, Mapping | Labelled):
        return True
    if not isinstance(data, Iterable) or isinstance(data, bytes):
        raise DataError(f"Can't use a {type(data).__name__} as data. Pass an array, a dict, a file or an iterable.")
    if not isinstance(data, list | tuple) or not data or not is_array(data[-1]):
        return False
    if inputs > 1:
        return True
    return isinstance(data, tuple) and len(data) == 2 and np.ndim(data[0]) != np.ndim(data[1])


def to_arrays(item: Any, lazy: bool = False) -> Any:
    """`item` with every tensor as a NumPy array. With `lazy`, a `.npy` file stays on disk."""
    if isinstance(item, NpyFile):
        return item if lazy and item.shape else item[()]
    if isinstance(item, Mapping):
        return {name: to_arrays(value, lazy) for name, value in item.items()}
    if isinstance(item, list | tuple) and not is_array(item):
        return tuple(to_arrays(part, lazy) for part in item)
    if hasattr(item, "detach"):
        item = item.detach().cpu()
        item = item.float() if "bfloat" in str(item.dtype) else item
    return stack(item.numpy() if hasattr(item, "numpy") else item)


def stack(samples: Any) -> np.ndarray:
    try:
        return np.asarray(samples)
    except ValueError as error:
        raise DataError(
            "The samples differ in shape, so they make no array. Pass them as a list of batches."
        ) from error


def by_input(item: Any, names: Sequence[str]) -> tuple[dict[str, Any], Any]:
    """The arrays of one batch by input name, and its labels if it has any."""
    if isinstance(item, dict):
        missing = [name for name in names if name not in item]
        if missing:
            raise DataError(
                f"The data has no array for the input {missing[0]!r}: it has {list(item)}, and the model takes "
                f"{list(names)}. Rename an array, or pick one array of a file as FILE.npz:KEY."
            )
        labels = next((item[key] for key in (LABELS, "label") if key in item and key not in names), None)
        return {name: item[name] for name in names}, labels
    parts = item if isinstance(item, tuple) else (item,)
    if len(parts) in (1, 2) and isinstance(parts[0], dict | tuple):
        return by_input(parts[0], names)[0], parts[1] if parts[1:] else None
    if len(parts) not in (len(names), len(names) + 1):
        raise DataError(
            f"The model takes the inputs {list(names)}, but a batch of the data has {len(parts)} array(s). "
            "Pass a dict by input name."
        )
    return dict(zip(names, parts, strict=False)), parts[-1] if len(parts) > len(names) else None


def _first_rows(item: Any) -> Any:
    if isinstance(item, dict):
        return {name: _first_rows(value) for name, value in item.items()}
    if isinstance(item, tuple):
        return tuple(map(_first_rows, item))
    return item[:_EXAMPLE_ROWS] if item.shape else item


def _is_nested(item: object) -> bool:
    return isinstance(item, Number) or isinstance(item, list) and bool(item) and _is_nested(item[0])


def _preprocessed(item: Any, preprocess: Preprocess) -> Any:
    is_labelled = isinstance(item, list | tuple) and len(item) == 2
    return (preprocess(_own(item[0])), item[1]) if is_labelled else preprocess(_own(item))


def _own(sample: Any) -> Any:
    """A copy for `preprocess`, which may work in place."""
    return sample.copy() if isinstance(sample, np.ndarray) else sample.clone() if hasattr(sample, "clone") else sample


def file_and_key(path: Path) -> tuple[Path, str | None]:
    """The two parts of `FILE.npz:KEY`."""
    if not path.exists() and (at := str(path).lower().find(".npz:")) >= 0:
        return Path(str(path)[: at + 4]), str(path)[at + 5 :]
    return path, None


def _open_file(path: Path) -> Any:
    path, key = file_and_key(path)
    if not path.is_file():
        raise DataError(f"The data file {path} does not exist.")
    try:
        if not zipfile.is_zipfile(path):
            return NpyFile(path)
        with np.load(path) as archive:
            if key is None:
                return archive["arr_0"] if archive.files == ["arr_0"] else dict(archive)
            if key not in archive.files:
                raise DataError(f"{path} has no array {key!r}, only {archive.files}.{did_you_mean(key, archive.files)}")
            samples = archive[key]
            # A file with several splits has labels for one of them at most, and only the length can tell which.
            same_length = [name for name in archive.files if _length(archive, name) == samples.shape[:1]]
            return Labelled(samples, archive[LABELS]) if sorted(same_length) == sorted([key, LABELS]) else samples
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(
            f"Can't read {path} as a .npy or .npz file of numbers: it is truncated, holds Python objects or has "
            "another format. Write it with numpy.save or numpy.savez."
        ) from error


def _length(archive: Any, name: str) -> tuple[int, ...]:
    with archive.zip.open(f"{name}.npy") as member:
        version = np.lib.format.read_magic(member)
        read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        return read(member)[0][:1]
