"""Every notebook runs from top to bottom in an empty folder."""

import nbformat
import pytest
from nbclient import NotebookClient

from tests.corpus import CHECKOUT

each_notebook = pytest.mark.parametrize("path", sorted(CHECKOUT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)


@each_notebook
def test_a_notebook_is_valid_and_stored_without_outputs(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert [cell.source for cell in notebook.cells if cell.get("outputs")] == []
    assert "widgets" not in notebook.metadata


@each_notebook
def test_a_notebook_runs(path, tmp_path):
    notebook = nbformat.read(path, 4)
    NotebookClient(notebook, kernel_name="python3", timeout=900).execute(cwd=tmp_path)
    # A value that fails to display leaves an error output, and does not stop the run.
    outputs = [output for cell in notebook.cells if not _may_raise(cell) for output in cell.get("outputs", [])]
    assert outputs
    assert [f"{output.ename}: {output.evalue}" for output in outputs if output.output_type == "error"] == []


def _may_raise(cell):
    return "raises-exception" in cell.metadata.get("tags", [])
