"""The Jupyter server's half of the JupyterLab extension."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jupyter_server.serverapp import ServerApp


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: ServerApp) -> None:
    from jupyter_server.utils import url_path_join

    from workbench.lab.routes import PageHandler

    server.web_app.add_handlers(".*$", [(url_path_join(server.base_url, "quant-workbench/page"), PageHandler)])
