"""Running many variants of one graph on the same samples, repeating only what lies after their first difference."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from cachetools import LRUCache

from workbench import jobs
from workbench.analysis.evaluation import Answers
from workbench.analysis.segments import Digests, Segment, can_split, split
from workbench.data.dataset import Batch, joined_labels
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

    def __init__(self, batches: Sequence[Batch]) -> None:
        self.batches = batches
        self.count = sum(batch.count for batch in batches)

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

    def answer(self, model: Model, samples: Samples, *, exact: bool = True) -> Answers:
        """The model's outputs. Without `exact`, float layers are cut apart too, which can change their last bits."""
        if can_split(model):
            outputs = self._run(split(model, self._digests, exact), samples)
        else:
            outputs = run_batches(Session(model, self._runtime).run, samples.batches, "Evaluating", samples.count)
        return samples.answers(outputs)

    def _run(self, segments: list[Segment], samples: Samples) -> Outputs:
        paths = itertools.accumulate((each.key for each in segments), lambda a, b: hashlib.sha256(a + b).digest())
        keys = [(samples, path) for path in paths]
        start, states = 0, [Tensors() for _ in samples.batches]
        for index in reversed(range(len(segments))):
            if (found := self._get(keys[index])) is not None:
                start, states = index + 1, found
                break
        steps = {index: self._session(segments[index]) for index in range(start, len(segments))}
        gathered: dict[int, list[Tensors]] = {index: [] for index in steps}
        outputs: Outputs = {}
        for batch, state in zip(samples.batches, states, strict=True):
            jobs.checkpoint()
            for index, session in steps.items():
                known = {**batch.feed, **state}
                known |= session.run({name: known[name] for name in map(name_of, segments[index].inputs)})
                state = {name: known[name] for name in segments[index].alive}
                if index in gathered:
                    # A copy, as the runtime's own array would keep its session's whole arena alive.
                    gathered[index].append({name: array.copy() for name, array in state.items()})
                    self._trim(gathered)
            for name, array in state.items():
                outputs.setdefault(name, []).append(batch.trim(array.copy()))
        for index, kept in gathered.items():
            self._put(keys[index], kept, _bytes(kept))
        return outputs

    def _trim(self, gathered: dict[int, list[Tensors]]) -> None:
        """Give up the largest cut point while one run's would take over half the budget."""
        sizes = {index: len(kept) * _bytes(kept[-1:]) for index, kept in gathered.items()}
        if sum(sizes.values()) > self._budget // 2:
            del gathered[max(sizes, key=sizes.__getitem__)]

    def _session(self, segment: Segment) -> Session:
        if (session := self._get(segment.key)) is None:
            jobs.checkpoint()
            model = segment.extract()
            session = Session(model, self._runtime)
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
