"""Rows and columns for the boxes of one scope. The renderer, which knows their sizes, turns these into pixels."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter

import fast_sugiyama

Link = tuple[int, int]

LONG, TOO_LONG = 16, 80
"""Spans in rows. A link past the first is a stub if its source has several such; past the second, always."""
UNTANGLED = 3000
"""The most cells for which the slow last step of crossing reduction runs."""


@dataclass(frozen=True)
class Layout:
    """Cells: first the boxes, then the bends of links that span rows.

    Args:
        bends: For each link, the cells that it passes through. A link that is absent is drawn as a stub.
    """

    rows: list[int]
    columns: list[int]
    bends: dict[Link, list[int]]


def lay_out(count: int, links: Sequence[Link], top: Sequence[int] = (), bottom: Sequence[int] = ()) -> Layout:
    """Place boxes `0..count`, with those in `top` and `bottom` alone in the first and last row."""
    rows = _rows(count, links, set(top), set(bottom))
    long_links = Counter(source for source, target in links if rows[target] - rows[source] > LONG)
    trunks: dict[int, list[int]] = defaultdict(list)
    bends: dict[Link, list[int]] = {}
    steps: dict[Link, None] = {}
    for source, target in links:
        span = rows[target] - rows[source]
        if span > (LONG if long_links[source] > 3 else TOO_LONG):
            continue
        # All links from one source run down one trunk, and branch off it.
        trunk = trunks[source]
        while len(trunk) < span - 1:
            trunk.append(len(rows))
            rows.append(rows[source] + len(trunk))
        path = [source, *trunk[: span - 1], target]
        bends[source, target] = path[1:-1]
        steps.update(dict.fromkeys(zip(path, path[1:], strict=False)))
    return Layout(rows, _columns(rows, list(steps), count), bends)


def _rows(count: int, links: Sequence[Link], top: set[int], bottom: set[int]) -> list[int]:
    """Each box as high as it can go; then side branches, such as a weight's, sink to just above their reader."""
    before: dict[int, list[int]] = {box: [] for box in range(count)}
    after: dict[int, list[int]] = defaultdict(list)
    for source, target in links:
        before[target].append(source)
        after[source].append(target)
    order = list(TopologicalSorter(before).static_order())
    rows = [0] * count
    for box in order:
        rows[box] = max((rows[source] + 1 for source in before[box]), default=int(bool(top) and box not in top))
    last = max((rows[box] for box in order if box not in bottom), default=0) + 1
    for box in bottom:
        rows[box] = last
    feeders: set[int] = set()
    for box in order:
        if box not in top and all(source in feeders and len(after[source]) == 1 for source in before[box]):
            feeders.add(box)
    for box in reversed(order):
        if box in feeders and after[box]:
            rows[box] = min(rows[target] for target in after[box]) - 1
    return rows


def _columns(rows: list[int], steps: list[Link], boxes: int) -> list[int]:
    """Sugiyama's method orders each row. Cells then line up under their parents, as far as that order allows."""
    order: dict[int, tuple[int, float]] = {}
    if len(set(rows)) < len(rows) and steps:
        parts = fast_sugiyama.from_edges(steps, transpose=len(rows) < UNTANGLED, check_layout=False)
        for index, (positions, *_) in enumerate(sorted(parts, key=lambda part: -len(part[0]))):
            order.update({int(cell): (index, x) for cell, (x, _) in positions})
    by_row: dict[int, list[int]] = defaultdict(list)
    for cell in sorted(range(len(rows)), key=lambda cell: order.get(cell, (len(rows), 0))):
        by_row[rows[cell]].append(cell)
    return _aligned([by_row[row] for row in sorted(by_row)], steps, boxes)


def _aligned(rows: list[list[int]], steps: list[Link], boxes: int) -> list[int]:
    """Join cells into straight vertical runs that never cross, and give each run a column number."""
    position = {cell: index for row in rows for index, cell in enumerate(row)}
    parents: dict[int, list[int]] = defaultdict(list)
    for source, target in steps:
        parents[target].append(source)
    run = {cell: cell for cell in position}
    length = {cell: int(cell < boxes) for cell in position}
    below = dict(length)
    for cell in reversed(position):
        for parent in parents[cell]:
            below[parent] = max(below[parent], below[cell] + (parent < boxes))
    for row in rows:
        # Long links stay straight first, then the paths with most boxes.
        pairs = [(parent, cell) for cell in row for parent in parents[cell]]
        pairs.sort(key=lambda pair: (min(pair) < boxes, -length[pair[0]] - below[pair[1]]))
        taken: list[Link] = []
        for parent, cell in pairs:
            here = position[parent], position[cell]
            if run[cell] == cell and all((here[0] - upper) * (here[1] - lower) > 0 for upper, lower in taken):
                taken.append(here)
                run[cell], length[cell] = run[parent], length[parent] + (cell < boxes)
    left_of: dict[int, set[int]] = {head: set() for head in run.values()}
    for row in rows:
        for left, right in zip(row, row[1:], strict=False):
            left_of[run[right]].add(run[left])
    column = {head: index for index, head in enumerate(TopologicalSorter(left_of).static_order())}
    return [column[run[cell]] for cell in range(len(run))]
