"""Reading a one-shot iterable more than once."""

from __future__ import annotations

import itertools
import os
import pickle
import tempfile
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

from workbench.errors import DataError

T = TypeVar("T")


class Replay(Generic[T]):
    """Pulls items as they are first needed, and keeps them in an anonymous temporary file.

    So every pass over the data sees the same samples, even from a generator or a shuffling loader, in constant memory.
    Past `limit` bytes nothing more is kept, and only the first pass gets there.
    """

    def __init__(self, items: Iterator[T], limit: int | None = None) -> None:
        self._items = items
        self._limit = limit
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as this object
        weakref.finalize(self, self._file.close)
        self._offsets: list[int] = []
        self._pulled = 0
        self._failure: BaseException | None = None
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator[T]:
        for index in itertools.count():
            with self._lock:
                item = self._get(index)
            if item is None:
                return
            yield item

    def _get(self, index: int) -> T | None:
        if index < len(self._offsets):
            self._file.seek(self._offsets[index])
            return pickle.load(self._file)
        if index < self._pulled:
            raise DataError("This data can be read only once. Pass it again.")
        if isinstance(self._failure, Exception):
            raise self._failure
        if self._failure is not None:
            warnings.warn(f"An interrupt ended the data's iterator, so only {index} batches are used.", stacklevel=2)
            return None
        try:
            item = next(self._items, None)
        except BaseException as error:
            self._failure = error
            raise
        if item is not None:
            end = self._file.seek(0, os.SEEK_END)
            if self._limit is None or end < self._limit:
                pickle.dump(item, self._file, protocol=5)
                self._offsets.append(end)
            self._pulled += 1
        return item
