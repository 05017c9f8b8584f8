"""Results that are computed once, whichever thread asks first."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from workbench import jobs

T = TypeVar("T")


class Memo:
    """A failed or cancelled computation leaves nothing behind, so the next caller starts it again."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.RLock] = {}

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._results:
            lock = self._locks.setdefault(key, threading.RLock())
            while not lock.acquire(timeout=0.05):
                jobs.checkpoint()
            try:
                if key not in self._results:
                    self._results[key] = compute()
            finally:
                lock.release()
        return self._results[key]

    def __contains__(self, key: Hashable) -> bool:
        return key in self._results

    def __reduce__(self) -> tuple[type[Memo], tuple[()]]:
        """A copy in another process starts empty, and keeps what that process computes."""
        return Memo, ()
