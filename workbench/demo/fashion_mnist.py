"""The whole Fashion-MNIST data set, for training. NOTICE credits it."""

from __future__ import annotations

import gzip
import os
from pathlib import Path
from typing import Literal

import numpy as np

from workbench.errors import DataError

CLASSES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
_DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"
_PREFIXES = {"train": "train", "test": "t10k"}


def load(split: Literal["train", "test"], count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The first `count` images, as float32 [N, 1, 28, 28] from 0 to 1, and their int64 labels."""
    folder = Path(os.environ.get("FASHION_MNIST_DIR", _DEBIAN_FOLDER))
    images = _read_idx(folder / f"{_PREFIXES[split]}-images-idx3-ubyte.gz")[:count, None]
    labels = _read_idx(folder / f"{_PREFIXES[split]}-labels-idx1-ubyte.gz")[:count]
    return images.astype(np.float32) / 255, labels.astype(np.int64)


def _read_idx(path: Path) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes())
    except (OSError, EOFError) as error:
        raise DataError(
            f"Can't read Fashion-MNIST from {path}: {error}. Install it with `apt install dataset-fashion-mnist`, or "
            "put the four .gz files of https://github.com/zalandoresearch/fashion-mnist in a folder and name it in "
            "the environment variable FASHION_MNIST_DIR."
        ) from error
    rank = content[3]
    return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(np.frombuffer(content, ">u4", rank, 4))
