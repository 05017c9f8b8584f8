import json
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests import corpus
from tests.nets import Net
from tests.networks.blocks import residual_blocks
from workbench.frontends import load_model
from workbench.views.graph.groups import CROWD, scope_path
from workbench.views.graph.scene import STUB, scene_of


def shown(scene, index=0):
    """The names of the boxes that a graph starts with."""
    names = []
    for member in scene.groups[index]["members"]:
        opened = member < 0 and not scene.groups[~member]["closed"]
        names += (
            shown(scene, ~member)
            if opened
            else [(scene.groups[~member] if member < 0 else scene.nodes[member])["name"]]
        )
    return names


def check_drawing(scene):
    """Each node has one place, no two cells share one, and every edge runs downward."""
    places = {}
    for index, group in enumerate(scene.groups):
        cells = list(zip(group["rows"], group["columns"], strict=True))
        assert len(set(cells)) == len(cells)
        for cell, member in enumerate(group["members"]):
            assert member not in places
            places[member] = index, cells[cell][0]
    assert {m for m in places if m >= 0} == {n for n, node in enumerate(scene.nodes) if "host" not in node}

    def depths(member):
        group, row = places[member]
        return [*(depths(~group) if group else []), row]

    for edge in scene.edges:
        source, target = (scene.nodes[edge[end]].get("host", edge[end]) for end in ("from", "to"))
        assert source == target or depths(source) < depths(target)
        rows = defaultdict(list)
        route = edge.get("route", [])
        for group, cell in zip(route[::2], route[1::2], strict=True):
            rows[group] += [] if cell == STUB else [scene.groups[group]["rows"][cell]]
        assert all(passed == sorted(set(passed)) for passed in rows.values())


@st.composite
def tangled_graphs(draw):
    """Random wiring, under scopes that paths leave and enter again."""
    net = Net()
    values = [net.input([1, 4])]
    for index in range(draw(st.integers(1, 45))):
        scope = draw(st.sampled_from(["", "a0.", "a1.", "a0.b0.", "a0.b1.", "a1.b0.", "c."]))
        op, count = draw(st.sampled_from([("Relu", 1), ("Neg", 1), ("Add", 2), ("Sum", 3)]))
        values.append(net.op(op, *(draw(st.sampled_from(values[-6:])) for _ in range(count)), name=f"{scope}n{index}"))
    return net.model(values[-1])


@settings(max_examples=40)
@given(tangled_graphs())
def test_any_wiring_under_any_scopes_is_drawn_downward(model):
    check_drawing(scene_of(load_model(model)))


@pytest.mark.parametrize("name", corpus.HARD_GRAPHS)
def test_hard_graphs_are_drawn_whole(name):
    model = load_model(corpus.hard_graph(name).path)
    scene = scene_of(model)
    check_drawing(scene)
    assert {node["name"] for node in scene.nodes if "end" not in node} == set(model.layers)


def test_repeated_blocks_start_closed():
    assert set(shown(scene_of(load_model(residual_blocks(12))))) >= {f"block{index}" for index in range(12)}


def test_outer_scopes_close_too_when_there_are_many_blocks():
    names = shown(scene_of(load_model(residual_blocks(150))))
    assert [name for name in names if name.startswith("stage") and ":" not in name] == ["stage0", "stage1", "stage2"]


def test_a_small_graph_starts_open():
    assert "block1.up" in shown(scene_of(load_model(residual_blocks(2))))


def test_a_value_that_every_block_reads_is_a_stub_at_far_readers():
    scene = scene_of(load_model(residual_blocks(40, scoped=False)))
    gates = [STUB in edge.get("route", []) for edge in scene.edges if scene.nodes[edge["from"]]["name"] == "gate"]
    assert not gates[0] and all(gates[5:])
    check_drawing(scene)


@pytest.mark.parametrize(
    ("name", "scopes"),
    [("block_3_expand", ["block_3"]), ("block2a_dwconv", ["block2a"]), ("conv2d_2", []), ("a.0.conv", ["a", "a.0"])],
)
def test_scopes_of_names(name, scopes):
    assert scope_path(name) == scopes


def test_a_scene_does_not_depend_on_the_weights():
    def scene(seed):
        net = Net(seed)
        return scene_of(load_model(net.model(net.dense(net.input([1, 64]), 64, 64, "fc")))).json

    assert scene(0) == scene(1)
    assert np.size(json.loads(scene(0))["nodes"]) == 3


def test_distilbert_shows_its_six_blocks_at_first_sight():
    names = shown(scene_of(wb.load(corpus.model("distilbert").path).model))
    assert len(names) < CROWD // 2
    assert [name for name in names if ".layer." in name] == [f"distilbert.transformer.layer.{n}" for n in range(6)]
