import shutil

import nbformat
import pytest
from nbclient import NotebookClient

from tests.cli.lab import build_lab
from tests.cli.shell import run
from tests.test_manual import shrink
from tests.tiny import ROOT, write_rows

QUICK_START = ROOT / "notebooks" / "quick_start.ipynb"
NOTEBOOKS = sorted({*ROOT.glob("notebooks/*.ipynb")} - {QUICK_START})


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


@pytest.mark.slow
def test_the_quick_start_converts_draws_and_exports(tmp_path):
    shutil.copytree(ROOT / "configs" / "tiny", tmp_path / "configs" / "tiny")
    for path in tmp_path.glob("configs/tiny/*"):
        shrink(path)
    for name in ("my", "questions"):
        write_rows(tmp_path / f"{name}.jsonl", [{"question": f"Ann has {n} pens", "answer": f"{n}"} for n in range(12)])
    (folder := tmp_path / "notebooks").mkdir()
    notebook = nbformat.read(QUICK_START, as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()
    assert figures(notebook) == 1
    assert (tmp_path / "runs" / "quick_start_export" / "config.json").is_file()
