import importlib.util
import os
import subprocess
import sys

import pytest

from tests.corpus import CHECKOUT


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """The content of a file of `conversions.py`, by name."""
    if importlib.util.find_spec("tensorflow") is None:
        pytest.skip("needs TensorFlow's converter, from the keras extra")
    folder = tmp_path_factory.mktemp("converted")
    command = [sys.executable, "-m", "tests.frontends.tflite.conversions", folder]
    subprocess.run(command, cwd=CHECKOUT, env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0"}, check=True)
    return lambda name: (folder / f"{name}.tflite").read_bytes()
