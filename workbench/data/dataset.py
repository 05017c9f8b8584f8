"""`Dataset`: the user's data as batches that a model accepts."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.data import sources
from workbench.data.checks import Fit, InputSpec
from workbench.data.replay import Replay
from workbench.errors import DataError
from workbench.graph.model import Model

_CHUNK_VALUES = 2**20


@dataclass(frozen=True)
class Batch:
    """One feed of a model.

    Args:
        count: How many samples it holds.
        filler: Repeated samples after those, which fill a model's fixed batch size.
        whole: The feed is one sample that must not be split or joined along axis 0.
    """

    feed: dict[str, np.ndarray]
    count: int
    labels: np.ndarray | None = None
    filler: int = 0
    whole: bool = False

    def rows(self, start: int, stop: int) -> Batch:
        feed = {name: array[start:stop] for name, array in self.feed.items()}
        labels = None if self.labels is None else self.labels[start:stop]
        return Batch(feed, min(stop, self.count) - start, labels)

    def trim(self, output: np.ndarray) -> np.ndarray:
        """A model's output for this feed, without the filler's rows."""
        if not self.filler or not output.ndim or len(output) % (self.count + self.filler):
            return output
        return output[: len(output) // (self.count + self.filler) * self.count]


class Dataset:
    """Samples for one model, which can be read any number of times. `count` is None until it is known.

    Args:
        source: An array, a dict or tuple of arrays, a file, a folder of images, or an iterable of batches.
        labels: One label per sample, in place of any that the source has.
        once: Only the first samples will be read twice, so an iterable need not be kept whole.
    """

    def __init__(
        self,
        source: Any,
        model: Model,
        preprocess: sources.Preprocess | None = None,
        labels: Any = None,
        *,
        once: bool = False,
    ) -> None:
        self._specs = [InputSpec.of(value) for value in model.inputs]
        self._labels = None if labels is None else np.atleast_1d(np.asarray(sources.to_arrays(labels)))
        self.count: int | None = None
        data = sources.open_data(source, preprocess)
        self._one_array = sources.is_one_batch(data, len(self._specs))
        self._chunks: Callable[[], Iterable[Batch]]
        if self._one_array:
            arrays = sources.to_arrays(data, lazy=True)
            self.count = self._count(self._fitted(arrays)[0], whole_allowed=False)
            self._chunks = lambda: self._checked([arrays])
        else:
            items = (sources.to_arrays(item) for item in data)
            self._chunks = Replay(self._checked(items), 2**26 if once else None).__iter__

    @property
    def fixed_batch(self) -> int | None:
        return next((spec.batch for spec in self._specs if spec.batch), None)

    @property
    def is_monotonous(self) -> bool:
        """Whether there are several samples and all are equal, or one that holds a single number throughout."""
        feeds = (batch.feed.values() for batch in self.batches(1))
        first, count = list(next(feeds)), 1
        for arrays in feeds:
            if not all(map(np.array_equal, first, arrays)):
                return False
            count += 1
        return count > 1 or all(array.size > 1 and (array == array.flat[0]).all() for array in first)

    def batches(self, size: int | None = None) -> Iterator[Batch]:
        """Feeds of up to `size` samples, or of the model's fixed batch size.

        With None, batches stay as the user made them, and one array is fed a sample at a time.
        """
        size = self.fixed_batch or size or (1 if self._one_array else None)
        pending: list[Batch] = []
        for chunk in self._chunks():
            if pending and (chunk.whole or _sample_shapes(chunk) != _sample_shapes(pending[0])):
                yield self._joined(pending)
                pending = []
            if chunk.whole or size is None:
                yield chunk
                continue
            start = 0
            while start < chunk.count:
                room = size - sum(part.count for part in pending)
                pending.append(chunk.rows(start, start + room))
                start += room
                if start <= chunk.count:
                    yield self._joined(pending)
                    pending = []
        if pending:
            yield self._joined(pending)

    def as_given(self) -> Iterator[Batch]:
        """Feeds as the runtime itself would be given them: one array is one feed, unless the batch size is fixed."""
        return self.batches(self.count if self._one_array else None)

    def head(self, count: int) -> Dataset:
        """The first samples, held in memory."""
        return self.part(0, count)

    def part(self, start: int, stop: int) -> Dataset:
        """The samples from `start` up to `stop`, held in memory."""
        kept, seen = [], 0
        for chunk in self._chunks():
            if seen + chunk.count > start and seen < stop:
                kept.append(chunk if chunk.whole else chunk.rows(max(start - seen, 0), stop - seen))
            seen += chunk.count
            if seen >= stop:
                break
        return self._holding(kept)

    def take(self, wanted: Callable[[int], bool]) -> Dataset:
        """The samples whose position is `wanted`, held in memory."""
        kept, seen = [], 0
        for chunk in self._chunks():
            rows = [row for row in range(chunk.count) if wanted(seen + row)]
            if rows and not chunk.whole:
                labels = None if chunk.labels is None else chunk.labels[rows]
                kept.append(Batch({name: array[rows] for name, array in chunk.feed.items()}, len(rows), labels))
            elif rows:
                kept.append(chunk)
            seen += chunk.count
        return self._holding(kept)

    def _holding(self, chunks: list[Batch]) -> Dataset:
        part = copy.copy(self)
        part._chunks, part.count = chunks.__iter__, sum(chunk.count for chunk in chunks)
        return part

    def _fitted(self, item: Any) -> tuple[list[tuple[InputSpec, Any, Fit]], Any]:
        arrays, labels = sources.by_input(item, [spec.name for spec in self._specs])
        fitted = []
        for spec in self._specs:
            array = arrays[spec.name]
            if isinstance(array, tuple):
                array = sources.stack(array)
            if array.shape[:1] == (0,) and self._one_array:
                raise sources.no_samples()
            fit = spec.fit(array.shape)
            fitted.append((spec, array[()][None], Fit.ROWS) if fit is Fit.SINGLE else (spec, array, fit))
        return fitted, labels

    @staticmethod
    def _count(fitted: list[tuple[InputSpec, Any, Fit]], whole_allowed: bool) -> int | None:
        """How many samples the arrays hold; None if they are one feed whose axes 0 are not all a batch."""
        counts = {spec.name: array.shape[0] for spec, array, fit in fitted if fit is not Fit.SCALAR}
        if len(set(counts.values())) <= 1:
            return next(iter(counts.values()), 1)
        exact = all(fit is not Fit.STACKED and spec.batch in (None, counts.get(spec.name)) for spec, _, fit in fitted)
        if exact and (whole_allowed or any((spec.batch or 0) > 1 for spec, _, _ in fitted)):
            return None
        raise DataError(f"The inputs have different numbers of samples along axis 0: {counts}. Give each the same.")

    def _checked(self, items: Iterable[Any]) -> Iterator[Batch]:
        seen = 0
        for item in items:
            fitted, labels = self._fitted(item)
            labels = None if labels is None else np.atleast_1d(np.asarray(labels))
            for chunk in self._split(fitted, labels, seen):
                if self._labels is not None:
                    chunk = replace(chunk, labels=self._labels[seen : seen + chunk.count])
                seen += chunk.count
                yield chunk
        if not seen:
            raise sources.no_samples()
        if self._labels is not None and len(self._labels) != seen:
            raise DataError(f"There are {len(self._labels)} labels for {seen} samples. Give one for each.")
        self.count = seen

    def _split(self, fitted: list[tuple[InputSpec, Any, Fit]], labels: np.ndarray | None, seen: int) -> Iterator[Batch]:
        count = self._count(fitted, whole_allowed=not self._one_array)
        if count is None:
            yield Batch({spec.name: spec.convert(array[()], seen) for spec, array, _ in fitted}, 1, labels, whole=True)
            return
        if labels is not None and len(labels) != count:
            if count > 1:
                raise DataError(f"There are {len(labels)} labels for {count} samples. Give one for each.")
            labels = labels[None]
        whole = any(fit is not Fit.ROWS for _, _, fit in fitted)
        step = 1 if whole else max(1, _CHUNK_VALUES // max(1, sum(math.prod(a.shape[1:]) for _, a, _ in fitted)))
        step = step if self._one_array or whole else max(count, 1)
        for start in range(0, count, step):
            feed = {}
            for spec, array, fit in fitted:
                part = spec.convert(array if fit is Fit.SCALAR else array[start : start + step], seen + start)
                feed[spec.name] = part.reshape(part.shape[1:]) if fit is Fit.STACKED else part
            part_labels = None if labels is None else labels[start : start + step].copy()
            yield Batch(feed, min(step, count - start), part_labels, whole=whole)

    def _joined(self, parts: list[Batch]) -> Batch:
        batch = parts[0]
        if len(parts) > 1:
            feed = {name: np.concatenate([part.feed[name] for part in parts]) for name in batch.feed}
            batch = Batch(feed, sum(part.count for part in parts), joined_labels(parts))
        size = self.fixed_batch or batch.count
        if size == batch.count:
            return batch
        order = np.arange(size) % batch.count
        return replace(batch, feed={name: rows[order] for name, rows in batch.feed.items()}, filler=size - batch.count)

    def __repr__(self) -> str:
        return f"<Dataset of {self.count or 'uncounted'} samples for {[spec.name for spec in self._specs]}>"


def joined_labels(batches: Iterable[Batch]) -> np.ndarray | None:
    labels = [batch.labels for batch in batches]
    known = [part for part in labels if part is not None]
    if not known or len(known) < len(labels):
        return None
    same_shape = len({part.shape[1:] for part in known}) == 1
    return np.concatenate(known if same_shape else [part.ravel() for part in known])


def _sample_shapes(batch: Batch) -> list[tuple[int, ...]]:
    return [array.shape[1:] for array in batch.feed.values()]
