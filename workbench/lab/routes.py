"""`GET quant-workbench/page?path=...`: the viewer's page for a model file."""

from __future__ import annotations

import asyncio
import subprocess
import sys

from jupyter_core.utils import ensure_async
from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from tornado import web

LARGEST_FILE = 2**31
SECONDS_ALLOWED = 300


class PageHandler(APIHandler):
    """Whoever may read a file through Jupyter may view it, and nobody else."""

    auth_resource = "contents"

    @web.authenticated
    @authorized
    async def get(self) -> None:
        path, contents = self.get_query_argument("path", strip=False), self.contents_manager
        if not contents.allow_hidden and await ensure_async(contents.is_hidden(path)):
            raise web.HTTPError(404, "There is no such file.")
        about = await ensure_async(contents.get(path, content=False, type="file"))
        if (about.get("size") or 0) > LARGEST_FILE:
            self._refuse(f"{about['name']} is over 2 GiB, the most that the viewer reads. Use 'Open in workbench'.")
            return
        file = await ensure_async(contents.get(path, content=True, type="file", format="base64"))
        # A process of its own, so that a damaged model can't take the server down, and a large one leaves no trace.
        command = [sys.executable, "-P", "-m", "workbench.lab.page", file["name"]]
        try:
            done = await asyncio.to_thread(
                subprocess.run, command, input=file["content"].encode(), capture_output=True, timeout=SECONDS_ALLOWED
            )
        except subprocess.TimeoutExpired:
            self._refuse(f"{file['name']} could not be drawn within {SECONDS_ALLOWED} seconds.")
            return
        if done.returncode == 0:
            self.finish(done.stdout)
        elif done.returncode == 2:
            self._refuse(done.stdout.decode())
        else:
            self.log.error("Drawing %r failed:\n%s", path, done.stderr.decode(errors="replace"))
            self._refuse(f"{file['name']} could not be drawn. The Jupyter server's log has the cause.", 500)

    def _refuse(self, message: str, status: int = 422) -> None:
        self.set_status(status)
        self.finish({"message": message})
