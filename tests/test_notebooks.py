import shutil

import nbformat
import pytest
from nbclient import NotebookClient

from tests.cli.lab import build_lab
from tests.cli.shell import run
from tests.tiny import ROOT

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def figures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_draws_the_shipped_results_and_then_a_run_of_the_users(path, tmp_path, monkeypatch):
    monkeypatch.chdir(build_lab(tmp_path))
    folder = shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    method = {"efficient_dlm": "dlm", "sigma": "sigma", "dlite": "dlite", "comparison": "ar"}[path.stem]
    name = {"dlm": "block_dlm", "ar": "autoregressive"}.get(method, method)
    run(f"fit --config lab/{method}.yaml --trainer.default_root_dir runs/tiny-{name}")
    notebook = nbformat.read(path, as_version=4)
    stored = figures(notebook)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()
    assert figures(notebook) == stored + 1 > 1
