"""The commands and Python snippets of the README and the docs run, with small stand-ins for models and data."""

import gzip
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from lit_dlm.runs.processes.pool import Command, Slot, run_all
from tests.serving.servers import serve_command
from tests.tiny import ROOT, SIZES, SMOL, write_rows

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
CANNOT_RUN = {
    r"^(make|pip|git|cd|\.) |^python -m ": "sets up, tests or measures",
    r"^tensorboard ": "serves until it is stopped",
    r"^(torchrun|sbatch) ": "needs a cluster",
    r"configs/paper/": "needs the papers' models and corpora",
    r"--suite |arc_easy,piqa|main.py mteb |simple_evaluate|mteb.evaluate|load_dataset": "needs data sets from the Hub",
    r"torch.cuda.graph": "needs a GPU",
    r"--push_to_hub": "uploads",
}
STAND_INS = {SMOL: "runs/tiny-autoregressive", "Qwen/Qwen3-0.6B": "builtin:qwen3", "max_steps 2000": "max_steps 2"}
STAND_INS["dspark.yaml"] = "dspark.yaml --model.target_layers [0,1]"  # the stand-in has three layers
STAND_INS["my_study.yaml"] = "my_study.yaml --output runs/sweeps/my_study"  # where it is without `SHORT_SWEEP`
FILES = ("my", "prompts", "questions", "traces", "held_out_traces", "gsm8k_train", "gsm8k_test")
DEFAULT_URL = "http://127.0.0.1:8000/v1"
SHORT_SWEEP = "--seeds [0] --trainer.max_steps 2 --data.train my.jsonl --data.val my.jsonl --data.limit 2"


def can_run(text):
    return not any(re.search(pattern, text) for pattern in CANNOT_RUN)


def steps(page):
    for language, block in re.findall(r"^```(bash|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        parts = [block] if language == "python" else block.replace("\\\n", "").splitlines()
        yield from ((language, part) for part in parts if part[:1] not in ("", "#") and can_run(part))


def shrink(path):
    config = yaml.safe_load(path.read_text())
    settings = config["model"]["init_args"]
    for key in ("backbone", "target"):
        if settings.get(key) == SMOL:
            settings[key] = STAND_INS[SMOL]
    if settings.get("backbone") == "builtin:qwen3":
        settings["config_overrides"] = {**SIZES, "num_hidden_layers": 3}
    if "feature_count" in settings:
        settings["feature_count"] = 2
    settings.setdefault("sampler", {})["max_new_tokens"] = 4
    config["data"] = {"train": "my.jsonl", "test": "questions.jsonl", "batch_size": 4}
    config["trainer"] = {"accelerator": "cpu", "max_steps": 2}
    path.write_text(yaml.safe_dump(config))


def run(arguments):
    run_all("Manual", [command := Command("", arguments, Path("log").resolve())], [Slot(None, 1)], lambda _: None)
    assert command.error == "", arguments


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A checkout after `make demo`, with the files and the run `runs/x` that the manual takes for granted."""
    folder = tmp_path_factory.mktemp("manual")
    for name in ("configs", "examples"):
        shutil.copytree(ROOT / name, folder / name)
    for pattern in ("configs/tiny/*", "configs/small/*", "examples/two_ahead.yaml"):
        for path in folder.glob(pattern):
            shrink(path)
    rows = [{"question": f"Ann has {a} pens , buys 1 .", "answer": f"#### {a + 1}"} for a in range(12)]
    for name in FILES:
        write_rows(folder / f"{name}.jsonl", rows[:2] if name == "gsm8k_test" else rows)
    (folder / "chats").mkdir()
    (folder / "chats/a.jsonl.gz").write_bytes(gzip.compress((folder / "my.jsonl").read_bytes()))
    (folder / "questions.txt").write_text("Ann has 2 pens\n")
    for name in ("export.csv", "val.csv"):
        (folder / name).write_text("problem,solution\nZoë has 2 pens,#### 2\n", encoding="cp1252")
    (folder / "main.py").symlink_to(ROOT / "main.py")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("LIT_DLM_CACHE", str(folder / "tokens"))
        for method in ("block_dlm", "block_dlm_joint", "sigma", "dlite"):
            run(["fit", "--config", f"configs/tiny/{method}.yaml"])
    shutil.copytree(folder / "runs/tiny-block_dlm", folder / "runs/x")
    return folder


@pytest.fixture
def servers():
    with ExitStack() as stack:
        yield stack


@pytest.mark.slow
@pytest.mark.xdist_group("manual")
@pytest.mark.parametrize("page", [page for page in PAGES if any(steps(page))], ids=lambda page: page.stem)
def test_a_page_runs_from_top_to_bottom(page, trained, servers, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "checkout", symlinks=True))
    monkeypatch.setattr(sys, "path", list(sys.path))
    url = None
    for language, text in steps(page):
        if language == "python":
            text = text.replace(DEFAULT_URL, url) if DEFAULT_URL in text else text
            exec(compile(text, str(page), "exec"), {"__name__": "__main__"})
            continue
        for name, stand_in in STAND_INS.items():
            text = text.replace(name, stand_in)
        words = shlex.split(text + f" {SHORT_SWEEP}" * (" sweep " in text), comments=True)
        if words[0] == "export":
            sys.path.append(os.path.realpath(words[1].removeprefix("PYTHONPATH=")))
        elif words[2:3] == ["serve"]:
            url, _ = servers.enter_context(serve_command(*words[3:]))
        elif "|" in words:
            subprocess.run(text.replace("python", shlex.quote(sys.executable)), shell=True, check=True)
        else:
            assert words[:2] == ["python", "main.py"], f"Say in CANNOT_RUN why this cannot run: {text}"
            run(words[2:])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        name, _, anchor = target.partition("#")
        file = page.parent / name if name else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], target
