"""Running many variants of one graph on the same samples, repeating only what lies after their first difference."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import threading
from typing import Any

import numpy as np
from cachetools import LRUCache

from workbench import jobs
from workbench.analysis.evaluation import Answers
from workbench.analysis.segments import Digests, Segment, can_split, split
from workbench.data.dataset import Batch, Dataset, joined_labels
from workbench.graph.model import Model
from workbench.graph.nodes import name_of
from workbench.runtime.batching import Outputs, run_batches
from workbench.runtime.session import Runtime, Session

BUDGET_BYTES = 2**30
"""For the tensors at cut points and the sessions of segments, together."""
_LEAST_SESSION_BYTES = 2**23
"""A session has threads and scratch memory, however small its weights are."""

Tensors = dict[str, np.ndarray]


class Samples:
    """Batches that stay the same. Their identity is part of the key of what is computed from them."""

    def __init__(self, data: Dataset, size: int | None) -> None:
        self.batches = list(data.batches(size))
        self.count = sum(batch.count for batch in self.batches)
        self._separable = size is not None and not data.fixed_batch

    @property
    def apart(self) -> list[Batch]:
        """One sample in each batch, if the model takes them so."""
        if not self._separable:
            return self.batches
        return [one for b in self.batches for one in ([b] if b.whole else (b.rows(i, i + 1) for i in range(b.count)))]

    def answers(self, outputs: Outputs) -> Answers:
        return Answers(outputs, [batch.count for batch in self.batches], joined_labels(self.batches))


class Runner:
    """Results are kept under the hash of all that led to them, so no edit can make one stale. Threads may share it."""

    def __init__(self, runtime: Runtime, budget: int = BUDGET_BYTES) -> None:
        self._runtime, self._budget = runtime, budget
        self._digests = Digests()
        self._kept: LRUCache[Any, tuple[Any, int]] = LRUCache(budget, lambda entry: entry[1])
        self._lock = threading.Lock()

    @property
    def kept_bytes(self) -> int:
        return int(self._kept.currsize)

    def answer(self, model: Model, samples: Samples, *, exact: bool = True, keep: bool = True) -> Answers:
        """The model's outputs.

        Args:
            exact: Otherwise float layers are cut apart too, which can change their last bits.
            keep: Whether later models may use this one's tensors and sessions.
        """
        if can_split(model):
            outputs = self._run(split(model, self._digests, exact), samples, keep)
        else:
            outputs = run_batches(Session(model, self._runtime).run, samples.batches, "Evaluating", samples.count)
        return samples.answers(outputs)

    def _run(self, segments: list[Segment], samples: Samples, keep: bool) -> Outputs:
        paths = itertools.accumulate((each.key for each in segments), lambda a, b: hashlib.sha256(a + b).digest())
        keys = [(samples, path) for path in paths]
        start, states = 0, [Tensors() for _ in samples.batches]
        # Reading every cut point on the way marks it as used: a later edit may lie further upstream.
        for index, key in enumerate(keys):
            if (found := self._get(key)) is not None:
                start, states = index + 1, found
        steps = {index: self._session(segments[index], keep) for index in range(start, len(segments))}
        gathered: dict[int, list[Tensors]] = {index: [] for index in steps if keep}
        outputs: Outputs = {}
        held = 0
        for batch, state in zip(samples.batches, states, strict=True):
            jobs.checkpoint()
            for index, session in steps.items():
                known = {**batch.feed, **state}
                known |= session.run({name: known[name] for name in map(name_of, segments[index].inputs)})
                state = {name: known[name] for name in segments[index].alive}
                if index in gathered:
                    gathered[index].append(state)
                    if (held := held + _bytes([state])) > self._budget // 2:
                        # One run may fill half the budget. Its largest cut point is the least worth its room.
                        held -= _bytes(gathered.pop(max(gathered, key=lambda each: _bytes(gathered[each]))))
            for name, array in state.items():
                outputs.setdefault(name, []).append(batch.trim(array.copy()))
        for index, kept in gathered.items():
            self._put(keys[index], kept, _bytes(kept))
        return outputs

    def _session(self, segment: Segment, keep: bool) -> Session:
        if (session := self._get(segment.key)) is None:
            jobs.checkpoint()
            model, options = segment.extract(), self._runtime.options()
            # An arena would hold memory that the budget can't see, for as long as the session or one result lives.
            options.enable_cpu_mem_arena = False
            session = Session(model, self._runtime, options=options)
            if keep:
                self._put(segment.key, session, _LEAST_SESSION_BYTES + model.weight_bytes)
        return session

    def _get(self, key: Any) -> Any:
        with self._lock:
            return self._kept.get(key, (None, 0))[0]

    def _put(self, key: Any, value: Any, size: int) -> None:
        with self._lock, contextlib.suppress(ValueError):  # what exceeds the whole budget is not kept
            self._kept[key] = value, size


def _bytes(states: list[Tensors]) -> int:
    return sum(getattr(array, "nbytes", 0) for state in states for array in state.values())
