"""Builds the browser code while the package is being built."""

import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parent
PACKAGES = {"graph-view": "--include=dev", "jupyterlab": "--omit=dev"}


def build_browser_code(target: str, version: str) -> None:
    """An sdist already holds the result. In a clone it is always made anew, so that it is never stale."""
    if (ROOT / "PKG-INFO").exists():
        return
    npm = shutil.which("npm")
    if npm is None:
        raise SystemExit("Installing from a clone needs Node.js 20.19 or later, with npm. A built wheel needs neither.")
    for package, scope in PACKAGES.items():
        for arguments in (["ci", scope, "--no-audit", "--no-fund"], ["run", "build"]):
            subprocess.run([npm, *arguments], cwd=ROOT / "extensions" / package, check=True)
