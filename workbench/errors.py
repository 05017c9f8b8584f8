"""Errors that a user can cause. Each message says what was found, why it can't work, and what to do."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class WorkbenchError(Exception):
    """The base of every error that a user can cause."""


class ModelError(WorkbenchError):
    """A model can't be read, run or converted."""


class DataError(WorkbenchError):
    """Data is missing, or does not fit the model."""


class RecipeError(WorkbenchError):
    """A recipe or scheme is malformed, or does not fit the model or the target."""


class PassError(WorkbenchError):
    """A pass broke the graph or changed its numbers."""


class Cancelled(WorkbenchError):
    """A job was stopped before it finished."""


class AccuracyWarning(UserWarning):
    """The quantized model is far from the float one."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence with a leading space that suggests the nearest choices, or nothing if none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    near = difflib.get_close_matches(word.casefold(), by_folded, n=3)
    return f" Did you mean {' or '.join(repr(by_folded[match]) for match in near)}?" if near else ""
