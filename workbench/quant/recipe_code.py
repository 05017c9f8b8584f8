"""A recipe as Python source."""

from __future__ import annotations

from workbench.quant.cases import CASES
from workbench.quant.recipe import Case, Recipe
from workbench.quant.rules import Rule
from workbench.quant.scheme import Scheme


def to_code(recipe: Recipe) -> str:
    first, base = _start(recipe)
    calls = [_entry(entry) for entry in recipe.rules]
    if recipe.skipped_passes:
        calls.append(f".without_pass({', '.join(map(repr, recipe.skipped_passes))})")
    if recipe.calibrator != base.calibrator:
        calls.append(f".calibrate(wb.{recipe.calibrator!r})")
    if added := [each for each in recipe.refinements if each not in base.refinements]:
        calls.append(f".refine({', '.join(f'wb.{each!r}' for each in added)})")
    line = first + "".join(calls)
    return line if len(line) <= 88 else "\n    ".join(["(", first, *calls]) + "\n)"


def _start(recipe: Recipe) -> tuple[str, Recipe]:
    if not recipe.only_if_better:
        return ("wb.Recipe()", Recipe()) if recipe.starts_quantized else ("wb.Recipe.none()", Recipe.none())
    best = Recipe.best()
    if recipe.starts_quantized and list(map(type, recipe.refinements)) == list(map(type, best.refinements)):
        return "wb.Recipe.best()", best
    return f"wb.Recipe(starts_quantized={recipe.starts_quantized}, only_if_better=True)", Recipe()


def _entry(entry: Rule | Case) -> str:
    if isinstance(entry, Case):
        return f".case({'wb.cases.' if type(entry) in CASES.values() else ''}{entry!r})"
    options = {name: list(value) if name == "inputs" else value for name, value in entry.options().items()}
    keywords = [f"{name}={'wb.' if isinstance(value, Scheme) else ''}{value!r}" for name, value in options.items()]
    return f".{'quantize' if entry.quantize else 'skip'}({', '.join([*map(repr, entry.names), *keywords])})"
