import shutil

import pytest

from tests.browser import serve_lab
from tests.corpus import CHECKOUT
from workbench import demo

EXTENSION = CHECKOUT / "extensions/jupyterlab"


@pytest.fixture(scope="package")
def lab_server(tmp_path_factory):
    """A server with the checkout's build of the extension, whichever one is installed."""
    if not (EXTENSION / "labextension").is_dir():
        pytest.skip("The extension is not built: run `make setup`.")
    folder = tmp_path_factory.mktemp("extension")
    shutil.copytree(EXTENSION / "labextension", folder / "home/data/labextensions/@quant-workbench/jupyterlab")
    (folder / "home/config/jupyter_server_config.d").mkdir(parents=True)
    shutil.copy(EXTENSION / "server-config.json", folder / "home/config/jupyter_server_config.d/quant-workbench.json")
    with serve_lab(folder) as server:
        shutil.copy(demo.MODEL, server.root / "fashion.onnx")
        yield server
