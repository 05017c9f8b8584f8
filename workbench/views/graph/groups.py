"""Which scopes are drawn as boxes that open and close."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import networkx as nx

from workbench.graph.names import scopes

SMALL_GRAPH = 24
"""Up to this many boxes, everything starts open."""
CROWD = 40
"""The most boxes that a graph starts with, if closing scopes can achieve it."""
BIG_SCOPE = 8
"""A scope that does not repeat needs this many boxes to be worth a frame."""
SMALLEST_CLUSTER = 4
BOOKKEEPING = "shapes and masks"


@dataclass(eq=False)
class Group:
    """A scope. Its members are node numbers and other groups."""

    name: str
    members: list[Group | int] = field(default_factory=list)
    repeats: bool = False
    closed: bool = False

    @property
    def groups(self) -> list[Group]:
        return [member for member in self.members if isinstance(member, Group)]

    def nodes(self) -> list[int]:
        return [node for m in self.members for node in (m.nodes() if isinstance(m, Group) else [m])]

    def walk(self) -> list[Group]:
        """This group and all inside it, outer ones first."""
        return [self, *(inner for group in self.groups for inner in group.walk())]

    def shown(self) -> int:
        return 1 if self.closed else sum(m.shown() if isinstance(m, Group) else 1 for m in self.members)


def scope_path(name: str) -> list[str]:
    """Keras names are flat, and mark their blocks with a number: `block_3_expand` lies in `block_3`."""
    return list(scopes(name)) or re.findall(r"^.*\d[a-z]?(?=_[a-zA-Z])|^.*?block_?\d+[a-z]?(?=_)", name)[:1]


def find_groups(paths: dict[int, list[str]], links: list[tuple[int, int]], bookkeeping: set[int]) -> Group:
    """The tree of scopes, from each node's scopes. No path leaves a group and comes back.

    Args:
        bookkeeping: Nodes that compute shapes and masks. A cluster of them gets a scope of its own.
    """
    clusters = nx.Graph((a, b) for a, b in links if {a, b} <= bookkeeping and paths[a] == paths[b])
    large = (cluster for cluster in nx.connected_components(clusters) if len(cluster) >= SMALLEST_CLUSTER)
    for count, cluster in enumerate(large, 1):
        paths |= {node: [*paths[node], BOOKKEEPING + f" {count}" * (count > 1)] for node in cluster}
    root = Group("")
    known: dict[tuple[str, ...], Group] = {(): root}
    for node, path in paths.items():
        for depth in range(1, len(path) + 1):
            if (key := tuple(path[:depth])) not in known:
                known[key] = Group(key[-1])
                known[key[:-1]].members.append(known[key])
        known[tuple(path)].members.append(node)
    _prune(root)
    _untangle(root, links)
    _close(root)
    return root


def _dissolve(parent: Group, unwanted: set[Group]) -> None:
    parent.members = [
        inner for m in parent.members for inner in (m.members if isinstance(m, Group) and m in unwanted else [m])
    ]


def _prune(group: Group) -> None:
    """Keep scopes that repeat, and big ones. A scope that only wraps repeated ones says nothing."""
    patterns = {inner: re.sub(r"\d+[a-z]?", "#", inner.name) for inner in group.groups}
    counts = Counter(patterns.values())
    unwanted = set()
    for inner, pattern in patterns.items():
        _prune(inner)
        size = len(inner.nodes())
        inner.repeats = counts[pattern] > 1 and not inner.name.startswith(BOOKKEEPING)
        inner.closed = inner.name.startswith(BOOKKEEPING)
        wraps = any(part.repeats for part in inner.groups)
        if len(inner.members) < 2 or not (inner.repeats or inner.closed or (size >= BIG_SCOPE and not wraps)):
            unwanted.add(inner)
    _dissolve(group, unwanted)


def _untangle(group: Group, links: list[tuple[int, int]]) -> None:
    """A scope that a path leaves and re-enters takes in what lies between. Scopes that interlock are dissolved."""
    while group.groups:
        owner = {node: m for m in group.members for node in (m.nodes() if isinstance(m, Group) else [m])}
        contracted = nx.DiGraph((owner[a], owner[b]) for a, b in links if owner[a] != owner[b])
        cycles = [cycle for cycle in nx.strongly_connected_components(contracted) if len(cycle) > 1]
        if not cycles:
            inside = defaultdict(list)
            for a, b in links:
                if owner[a] == owner[b]:
                    inside[owner[a]].append((a, b))
            for inner in group.groups:
                _untangle(inner, inside[inner])
            return
        for cycle in cycles:
            tangled = sorted((m for m in cycle if isinstance(m, Group)), key=lambda m: (len(m.nodes()), m.name))
            strays = sorted(m for m in cycle if isinstance(m, int))
            if len(tangled) == 1 and not tangled[0].closed and len(strays) <= len(tangled[0].nodes()):
                tangled[0].members += strays
                group.members = [m for m in group.members if m is tangled[0] or m not in cycle]
            else:
                _dissolve(
                    group, {m for m in tangled if m.closed} or {m for m in tangled if not m.repeats} or set(tangled)
                )


def _close(root: Group) -> None:
    """Close the innermost repeated blocks, and then ever outer ones while the graph is crowded."""
    if (boxes := root.shown()) <= SMALL_GRAPH:
        return
    for group in root.groups:
        group.closed |= not group.repeats and boxes > CROWD
    while True:
        repeated = [group for group in root.walk() if group.repeats and not group.closed]
        innermost = [g for g in repeated if not any(inner.repeats and not inner.closed for inner in g.walk()[1:])]
        for group in innermost:
            group.closed = True
        if not innermost or root.shown() <= CROWD:
            return
