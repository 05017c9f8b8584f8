"""The pass engine: runs passes on copies of a model and records what each one did."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from workbench import jobs
from workbench.display import Displayable
from workbench.graph.model import Model
from workbench.graph.shapes import infer_shapes
from workbench.passes.rewriter import Note, Rewriter

__all__ = ["Note", "Pass", "Rewriter", "Step", "Trace", "run_passes"]


@dataclass(frozen=True)
class Pass:
    """A named rewrite. Shapes are inferred after it, unless it `keeps_shapes` up to date itself."""

    name: str
    rewrite: Callable[[Rewriter], None]
    keeps_shapes: bool = False


@dataclass(frozen=True)
class Step:
    name: str
    before: Model
    after: Model
    rewrites: tuple[Note, ...]
    refusals: tuple[Note, ...]


@dataclass(frozen=True)
class Trace(Displayable):
    source: Model
    steps: tuple[Step, ...]

    @property
    def model(self) -> Model:
        """The model after the last pass."""
        return self.steps[-1].after if self.steps else self.source


def run_passes(model: Model, passes: Iterable[Pass]) -> Trace:
    source, steps, draft = model, [], None
    for each in passes:
        jobs.checkpoint()
        draft = draft or model.clone()  # a pass that changes nothing hands its copy on
        rewriter = Rewriter(draft)
        each.rewrite(rewriter)
        after = model
        if rewriter.rewrites:
            if not each.keeps_shapes:
                infer_shapes(draft)
            after, draft = Model(draft, model.name), None
        steps.append(Step(each.name, model, after, tuple(rewriter.rewrites), tuple(rewriter.refusals)))
        model = after
    return Trace(source, tuple(steps))
