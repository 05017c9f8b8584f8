"""The default passes, in order, and the choice among them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from workbench.errors import RecipeError, did_you_mean
from workbench.graph.model import Model
from workbench.passes import affine, cleanup, constants, dense, inline, opset, precision
from workbench.passes.engine import Pass, Rewriter, Trace, run_passes
from workbench.runtime.session import DEFAULT_RUNTIME, Feed, Runtime


def _own(*rewrites: Callable[[Rewriter], None]) -> tuple[Pass, ...]:
    return tuple(Pass(rewrite.__name__, rewrite, keeps_shapes=True) for rewrite in rewrites)


REQUIRED = (Pass("inline_functions", inline.inline_functions), *_own(opset.upgrade_opset, precision.to_float32))
"""Every other pass, and the quantizer, know only the form that these leave."""
PASSES = (
    *REQUIRED,
    *_own(
        cleanup.remove_dead_code,
        constants.fold_constants,
        cleanup.remove_identities,
        affine.fold_batch_norm,
        affine.fold_scale_and_shift,
        dense.fuse_dense,
    ),
)


def prepare(
    model: Model,
    *,
    only: Iterable[str] | str | None = None,
    skip: Iterable[str] | str = (),
    extra: Iterable[Pass] = (),
    verify: bool = False,
    feeds: Iterable[Feed] | None = None,
    runtime: Runtime = DEFAULT_RUNTIME,
) -> Trace:
    """Rewrite a model into the form that is quantized."""
    return run_passes(model, select(only, skip, extra))


def select(
    only: Iterable[str] | str | None = None, skip: Iterable[str] | str = (), extra: Iterable[Pass] = ()
) -> list[Pass]:
    """The passes to run. Raises RecipeError for an unknown name, or if a required pass is skipped."""
    passes = [*PASSES, *extra]
    names = [each.name for each in passes]
    chosen, skipped = (
        [given] if isinstance(given, str) else list(given) for given in (names if only is None else only, skip)
    )
    for name in (*chosen, *skipped):
        if name not in names:
            raise RecipeError(
                f"There is no pass {name!r}.{did_you_mean(str(name), names)} The passes are: {', '.join(names)}."
            )
    for each in REQUIRED:
        if each.name in skipped:
            raise RecipeError(f"The pass {each.name!r} can't be turned off: later passes and the quantizer rely on it.")
    return [each for each in passes if each in REQUIRED or (each.name in chosen and each.name not in skipped)]
