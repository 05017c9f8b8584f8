"""Writing outputs whole or not at all."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workbench.errors import WorkbenchError

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """With `~` expanded. Unlike pathlib, this leaves a name such as `~model.onnx` as it is."""
    if not isinstance(path, str | os.PathLike):
        raise WorkbenchError(f"A path is needed, not {path!r}.")
    return Path(os.path.expanduser(path))  # noqa: PTH111


def output_file(path: PathLike) -> Path:
    if not as_path(path).name or str(path).endswith(("/", os.sep)):
        raise WorkbenchError(f"Can't write {str(path)!r}: it names no file. Give a file name.")
    return as_path(path)


@contextmanager
def staged(folder: PathLike) -> Iterator[Path]:
    """Yield a scratch folder. Its files move into `folder` only if the block succeeds."""
    folder = as_path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".writing-") as scratch:
            yield Path(scratch)
            written = sorted(Path(scratch).iterdir())
            for file in written:
                if (folder / file.name).is_dir():
                    raise WorkbenchError(f"Can't write {folder / file.name}: it is a folder. Give a file name.")
            for file in written:
                file.replace(folder / file.name)
    except OSError as error:
        raise WorkbenchError(f"Can't write into {folder}: {error.strerror or error}.") from error


def write_file(path: PathLike, content: bytes | str) -> Path:
    """Write one file; text is written as UTF-8."""
    path = output_file(path)
    with staged(path.parent) as scratch:
        (scratch / path.name).write_bytes(content.encode() if isinstance(content, str) else content)
    return path
