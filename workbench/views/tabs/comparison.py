"""The display and report of `wb.compare`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import pandas as pd

from workbench.views.compare import Comparison
from workbench.views.kit import Chart, Content, Section, Switch, Table, View, displays, plain
from workbench.views.layer_graph import plan_graph, precision_colours, precision_of
from workbench.views.report import reproduction


@displays(Comparison)
def comparison(view: View, compared: Comparison) -> Content:
    experiments = compared._experiments
    each = {name: partial(_details, experiment) for name, experiment in experiments.items()}
    return [
        Table(compared.table, bars=[name for name in ("size_bytes", "sqnr_db", "cycles") if name in compared.table]),
        Chart(size_against_error(compared.table)) if "sqnr_db" in compared.table else None,
        Section("Layers that differ", _differences(experiments)),
        Section("Each experiment", Switch("experiment", each)),
    ]


def size_against_error(table: pd.DataFrame) -> dict[str, Any]:
    points = {
        "x": (table["size_bytes"] / 1024).tolist(),
        "y": table["sqnr_db"].tolist(),
        "text": [plain(name) for name in table.index],
    }
    style = {
        "type": "scatter",
        "mode": "markers+text",
        "textposition": "top center",
        "marker": {"size": 11},
        "cliponaxis": False,
    }
    hover = "%{text}<br>%{x:,.1f} KiB, %{y:.1f} dB<extra></extra>"
    axes = {"xaxis": {"title": {"text": "size, KiB"}}, "yaxis": {"title": {"text": "SQNR, dB"}}}
    return {"data": [{**points, **style, "hovertemplate": hover}], "layout": axes}


def _differences(experiments: Mapping[str, Any]) -> Content:
    columns = {
        name: {layer: precision_of(decision) for layer, decision in experiment.plan.decisions.items()}
        for name, experiment in experiments.items()
    }
    table = pd.DataFrame(columns)
    differing = table[table.nunique(axis=1) > 1].rename_axis("layer " if "layer" in table else "layer")
    return Table(differing, selects=list(differing.index)) if len(differing) else None


def _details(experiment: Any) -> Content:
    graph = plan_graph(
        experiment.model, experiment.plan, precision_colours(experiment.model, experiment.plan), height=480
    )
    return [graph, reproduction(experiment)]
