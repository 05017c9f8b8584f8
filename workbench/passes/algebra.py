"""Elementwise arithmetic as polynomials, so that a formula is recognised however an exporter has arranged it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import product

import numpy as np
import onnx_ir as ir

from workbench.graph.nodes import constant, op_of

Polynomial = dict[str, np.ndarray]
"""The coefficient of each product of one-letter unknowns: `{"": 1, "tx": 2}` is `1 + 2·t·x`. `X` is `1 / x`."""

ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Pow", "Reciprocal")
_FARTHEST = 12
"""Nodes. No formula that we look for is longer, and a bound keeps the search linear in the size of the graph."""


class Algebra:
    """Expresses values in some unknowns, and remembers the nodes that it went through."""

    def __init__(self, unknowns: Mapping[ir.Value, str]) -> None:
        self._found: dict[ir.Value, Polynomial | None] = {v: {name: np.ones(())} for v, name in unknowns.items()}

    def of(self, value: ir.Value | None, depth: int = _FARTHEST) -> Polynomial | None:
        """None if the value depends on anything but the unknowns and constants."""
        if value is None or depth < 0:
            return None
        if value not in self._found:
            self._found[value] = self._derive(value, depth)
        return self._found[value]

    def after(self, start: ir.Value) -> Iterator[tuple[ir.Node, Polynomial]]:
        """The nodes downstream of an unknown that are polynomials, nearest first."""
        pending, seen = deque(start.consumers()), set[ir.Node]()
        while pending and len(seen) < _FARTHEST:
            node = pending.popleft()
            if node not in seen and node.graph is start.graph and (terms := self.of(node.outputs[0])) is not None:
                seen.add(node)
                yield node, terms
                pending += node.outputs[0].consumers()

    def _derive(self, value: ir.Value, depth: int) -> Polynomial | None:
        node = value.producer()
        if node is None or op_of(node) not in ARITHMETIC:
            array = constant(value)
            return None if array is None else {"": array.astype(np.float64)}
        operands = []
        for operand in node.inputs:
            if (terms := self.of(operand, depth - 1)) is None:
                return None
            operands.append(terms)
        with np.errstate(all="ignore"):
            result = _OPERATIONS[op_of(node)](*operands)
        return result if result is not None and all(len(term) <= 4 for term in result) else None


def matches(terms: Polynomial | None, expected: Mapping[str, float | np.ndarray], rtol: float = 1e-5) -> bool:
    """Whether two polynomials agree, to the precision with which models store their constants."""
    if terms is None:
        return False
    return all(np.allclose(terms.get(key, 0), expected.get(key, 0), rtol, 0) for key in {*terms, *expected})


def ancestors(value: ir.Value | None, depth: int = 6) -> list[ir.Value]:
    """The value and those that it is computed from by arithmetic, nearest first. Constants are left out."""
    found, level = [], [value]
    for _ in range(depth):
        values = [each for each in dict.fromkeys(level) if each is not None and constant(each) is None]
        found += values
        producers = [node for each in values if (node := each.producer()) and op_of(node) in ARITHMETIC]
        level = [operand for node in producers for operand in node.inputs]
    return list(dict.fromkeys(found))


def _add(a: Polynomial, b: Polynomial) -> Polynomial:
    return {term: np.add(a.get(term, 0), b.get(term, 0)) for term in {*a, *b}}


def _negate(a: Polynomial) -> Polynomial:
    return {term: -coefficient for term, coefficient in a.items()}


def _multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    result: Polynomial = {}
    for (left, x), (right, y) in product(a.items(), b.items()):
        result = _add(result, {"".join(sorted(left + right)): x * y})
    return result


def _divide(a: Polynomial, b: Polynomial) -> Polynomial | None:
    if len(b) != 1:
        return None
    ((term, coefficient),) = b.items()
    return _multiply(a, {term.swapcase(): 1 / coefficient})


def _power(a: Polynomial, b: Polynomial) -> Polynomial | None:
    if set(b) != {""} or b[""].size != 1 or b[""].item() not in (2, 3):
        return None
    square = _multiply(_multiply(a, a), {"": np.ones_like(b[""])})
    return square if b[""].item() == 2 else _multiply(square, a)


_OPERATIONS: dict[str, Callable[..., Polynomial | None]] = {
    "Add": _add,
    "Sub": lambda a, b: _add(a, _negate(b)),
    "Mul": _multiply,
    "Div": _divide,
    "Neg": _negate,
    "Pow": _power,
    "Reciprocal": lambda a: _divide({"": np.ones(())}, a),
}
