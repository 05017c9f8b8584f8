"""`Recipe.best()`: trying each step, and keeping it only if held-out samples come closer to the float model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from workbench import jobs
from workbench.data.dataset import Batch
from workbench.graph import tensors
from workbench.graph.model import Model
from workbench.graph.nodes import name_of
from workbench.quant.calibrators import MSE, Calibrator, MinMax, Percentile
from workbench.quant.quantized import Quantized
from workbench.quant.recipe import DEFAULT_CALIBRATOR, Recipe
from workbench.quant.refine.refiner import Refiner
from workbench.quant.refinements import CorrectBias, Equalize, OptimizeRounding, Refinement, Trial
from workbench.runtime.compare import Sqnr
from workbench.runtime.session import Runtime, Session

Step = Refinement | Calibrator

_STRENGTHS = (0.75,)
_CALIBRATORS = (DEFAULT_CALIBRATOR, MSE(), MinMax(), Percentile(99.999))
_LEAST_GAIN_DB = 0.05
_DECIDING_OPS = ("ArgMax", "Cast", "Identity", "Softmax")


def choose(refiner: Refiner, recipe: Recipe, held_out: Sequence[Batch]) -> Quantized:
    judge = _Judge(refiner.model, held_out, refiner.runtime)
    steps = _steps(recipe)
    refiner.foresee(step for step in steps if isinstance(step, Equalize))
    kept: dict[type, Step] = {Calibrator: recipe.calibrator}
    best = refiner.build(recipe.calibrator, ())
    best_score = judge.score(best)
    tried = [(dict(kept), recipe.calibrator, best_score, True)]
    for step in jobs.progress(steps, "Trying refinements", len(steps)):
        chosen = {**kept, _kind(step): step}
        if any(chosen == earlier for earlier, *_ in tried):
            continue
        calibrator = chosen[Calibrator]
        assert isinstance(calibrator, Calibrator)
        candidate = refiner.build(calibrator, [each for each in chosen.values() if isinstance(each, Refinement)])
        score = judge.score(candidate)
        better = score > best_score + _LEAST_GAIN_DB
        tried.append((chosen, step, score, better))
        if better:
            kept, best, best_score = chosen, candidate, score
    trials = tuple(Trial(step, score, better and kept[_kind(step)] == step) for _, step, score, better in tried)
    return replace(best, trials=trials)


def _kind(step: Step) -> type:
    return Calibrator if isinstance(step, Calibrator) else type(step)


def _steps(recipe: Recipe) -> list[Step]:
    """Rounding comes first, as equalising adds to the weights' burden, and again in case other errors hid its gain."""
    asked = {
        kind: [each for each in recipe.refinements if type(each) is kind]
        for kind in (Equalize, OptimizeRounding, CorrectBias)
    }
    strengths = [Equalize(strength) for strength in _STRENGTHS if asked[Equalize]]
    rounding = asked[OptimizeRounding]
    return [*rounding, *asked[Equalize], *strengths, *_CALIBRATORS, *rounding, *asked[CorrectBias]]


class _Judge:
    """The SQNR of the worst output."""

    def __init__(self, model: Model, batches: Sequence[Batch], runtime: Runtime) -> None:
        self._batches, self._runtime = batches, runtime
        self._names = _judged_tensors(model)
        self._reference = self._run(model)

    def score(self, quantized: Quantized) -> float:
        scores = {name: Sqnr() for name in self._names}
        for batch, exact, found in zip(self._batches, self._reference, self._run(quantized.model), strict=True):
            for name, score in scores.items():
                score.add(exact[name], found[name], batch.count)
        return min(score.centred for score in scores.values())

    def _run(self, model: Model) -> list[dict[str, np.ndarray]]:
        session = Session(model, self._runtime, outputs=self._names)
        return [
            {name: batch.trim(array) for name, array in session.run(batch.feed).items()}
            for batch in jobs.progress(self._batches, "Judging", len(self._batches))
        ]


def _judged_tensors(model: Model) -> list[str]:
    """The outputs, but scores in place of what is decided from them.

    A Softmax hides the error of every sample but the few undecided ones, and those are too few to judge by.
    """
    judged = []
    for value in model.outputs:
        while (layer := model.producer(value)) is not None and layer.op in _DECIDING_OPS:
            value = layer.node.inputs[0] or value
        judged += [name_of(value)] if tensors.is_real(value) else []
    return judged or [name_of(value) for value in tensors.activations(model)[-1:]]
