"""The viewer's route, on a real server."""

import json
import shutil
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

import onnx
import pytest

from workbench import demo


def get(server, path, logged_in=True):
    headers = {"Authorization": f"token {server.token}"} if logged_in else {}
    request = Request(f"{server.url}quant-workbench/page?{urlencode({'path': path})}", headers=headers)
    try:
        with build_opener(ProxyHandler({})).open(request) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        return error.code, error.read().decode()


def test_the_page_has_the_layers_and_not_the_weights(lab_server):
    (lab_server.root / "mes modèles").mkdir()
    shutil.copy(demo.MODEL, lab_server.root / "mes modèles/-模型 #1.onnx")
    status, body = get(lab_server, "mes modèles/-模型 #1.onnx")
    assert status == 200
    assert "block.depthwise" in body
    assert len(body) < demo.MODEL.stat().st_size / 4


def test_the_route_needs_the_login(lab_server):
    status, body = get(lab_server, "fashion.onnx", logged_in=False)
    assert status == 403
    assert "block.depthwise" not in body


@pytest.mark.parametrize("path", ["../outside.onnx", ".hidden.onnx"])
def test_what_the_contents_manager_withholds_stays_withheld(lab_server, path):
    file = shutil.copy(demo.MODEL, lab_server.root / path).resolve()
    assert [get(lab_server, spelling)[0] for spelling in (path, str(file))] == [404, 404]


def test_a_model_with_external_data_is_drawn_without_that_data(lab_server):
    folder = lab_server.root / "split"
    folder.mkdir()
    onnx.save(onnx.load(demo.MODEL), folder / "fashion.onnx", save_as_external_data=True, location="weights.data")
    (folder / "weights.data").unlink()
    status, body = get(lab_server, "split/fashion.onnx")
    assert status == 200
    page, whole = json.loads(body), json.loads(get(lab_server, "fashion.onnx")[1])
    assert page["data"] == whole["data"]


def test_a_file_over_the_limit_is_refused_unread(lab_server):
    with (lab_server.root / "huge.onnx").open("wb") as file:
        file.truncate(2**31 + 1)
    status, body = get(lab_server, "huge.onnx")
    (lab_server.root / "huge.onnx").unlink()
    assert status == 422
    assert "huge.onnx is over 2 GiB" in body
