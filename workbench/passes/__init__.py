"""Rewrites of a model, and their trace."""

from workbench.passes.engine import Pass, Rewriter, Trace
from workbench.passes.pipeline import prepare

__all__ = ["Pass", "Rewriter", "Trace", "prepare"]
