"""The Bench's own graph, with its plan drawn on it."""

from __future__ import annotations

from workbench.graph.model import Model
from workbench.quant.plan import Plan
from workbench.quant.scheme import Scheme
from workbench.views import plugins
from workbench.views.graph.block import Graph
from workbench.views.graph.paint import Colouring
from workbench.views.view import View


def layer_graph(view: View, colours: str | Colouring = "precision", height: int | None = None) -> Graph:
    """The layers with Q/DQ badges. A name starts the "colour by" menu there; a colouring replaces the menu."""
    experiment = view.experiment
    menu = {plugin.name: plugin.function for plugin in plugins.find("colouring", experiment)}
    if isinstance(colours, str):
        return plan_graph(experiment.model, experiment.plan, menu, colour_by=colours, key=colours, height=height)
    return plan_graph(experiment.model, experiment.plan, colours, height=height)


def plan_graph(model: Model, plan: Plan, colours: object, **options: object) -> Graph:
    outputs = {site.tensor: site for site in plan.all_sites if site.role == "output"}
    badges = {("", tensor): integer_type(site.scheme) for tensor, site in outputs.items()}
    for site in plan.all_sites:
        if site.role == "input":
            before = outputs.get(site.tensor)
            steps = [before, site] if before and before.grid != site.grid else [site]
            badges[site.layer, site.tensor] = "→".join(integer_type(step.scheme) for step in steps)
    notes = {site.layer: f"w{site.scheme.bits}" for site in plan.all_sites if site.role == "weight"}
    return Graph(model, colours, notes=notes, badges=badges, **options)  # type: ignore[arg-type]


def integer_type(scheme: Scheme) -> str:
    return f"{'i' if scheme.signed else 'u'}{scheme.bits}"
