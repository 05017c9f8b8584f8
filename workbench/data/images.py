"""A folder of images as data."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from workbench.errors import DataError
from workbench.files import PathLike, as_path

_SUFFIXES = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")


@dataclass(frozen=True)
class ImageFolder:
    """Single samples, or `(sample, label)` pairs if there are `labels`. Each pass reads the files again."""

    files: tuple[Path, ...]
    labels: tuple[int, ...] | None
    preprocess: Callable[[Image.Image], Any]

    def __len__(self) -> int:
        return len(self.files)

    def __iter__(self) -> Iterator[Any]:
        for index, file in enumerate(self.files):
            image = read_image(file)
            try:
                sample = self.preprocess(image)
            except Exception as error:  # the user's own code
                raise DataError(f"preprocess fails on {file}, which it gets as an RGB PIL image: {error!r}") from error
            sample = np.asarray(sample) if isinstance(sample, Image.Image) else sample
            yield sample if self.labels is None else (sample, self.labels[index])


def image_folder(path: PathLike, preprocess: Callable[[Image.Image], Any] | None) -> ImageFolder:
    """The images under `path`, in the order of their names. Other files, and hidden ones, are passed over.

    If all lie in two or more subfolders, those are classes, numbered by name as torchvision and Keras do. The classes
    then take turns, so that the first samples, which calibration and live figures keep, are not all of one class.
    """
    folder = as_path(path)
    try:
        files = _images(folder, frozenset())
        classes = [entry.name for entry in _entries(folder) if entry.is_dir()]
    except OSError as error:
        raise DataError(f"Can't read the folder {error.filename}: {error.strerror}.") from error
    if not files:
        raise DataError(f"The folder {folder} has no images ({', '.join(_SUFFIXES)}). Pass arrays as a file.")
    if preprocess is None:
        raise DataError(
            f"{folder} is a folder of images, and only you know the size, layout and scale that the model wants. Pass "
            "preprocess=, a function from an RGB PIL image to one sample, such as "
            "lambda image: np.asarray(image.resize((224, 224)), np.float32).transpose(2, 0, 1) / 255."
        )
    if len(classes) < 2 or any(file.parent == folder for file in files):
        return ImageFolder(tuple(files), None, preprocess)
    numbers = {name: number for number, name in enumerate(classes)}
    turns = sorted(
        (turn, numbers[name], file)
        for name, members in itertools.groupby(files, lambda file: file.relative_to(folder).parts[0])
        for turn, file in enumerate(members)
    )
    return ImageFolder(tuple(file for _, _, file in turns), tuple(label for _, label, _ in turns), preprocess)


def read_image(file: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, in RGB."""
    try:
        with Image.open(file) as opened:
            image = ImageOps.exif_transpose(opened)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"Can't read the image {file}: {error}. Remove or replace it.") from error
    if image.mode.startswith("I;16"):  # converting would clip everything above 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")


def _entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__")))


def _images(folder: Path, above: frozenset[Path]) -> list[Path]:
    found = []
    for entry in _entries(folder) if folder.resolve() not in above else ():
        if entry.is_dir():
            found += _images(entry, above | {folder.resolve()})
        elif entry.suffix.lower() in _SUFFIXES:
            found.append(entry)
    return found
