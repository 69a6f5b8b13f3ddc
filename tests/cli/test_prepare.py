import json
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import yaml

import lit_dlm
from lit_dlm.data.token_cache import cache
from tests.cli.shell import refused, run
from tests.tiny import ROOT, tiny, write_rows

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_DLM_CACHE", str(tmp_path / "tokens"))


def forbid_tokenising(monkeypatch):
    monkeypatch.setattr(cache, "extend", lambda *_: pytest.fail("fit did not find what prepare made"))


def change(name, *, model=(), **sections):
    path = Path(f"lab/{name}.yaml")
    config = yaml.safe_load(path.read_text())
    config["model"]["init_args"].update(model)
    for section, settings in sections.items():
        config[section].update(settings)
    path.write_text(yaml.safe_dump(config))


def steps_of(run_folder):
    return json.loads(Path(run_folder, "model/lit_dlm.json").read_text())["step"]


@pytest.fixture
def mixture(monkeypatch):
    """lab/ar.yaml with only a budget, on a streamed repository and a local file."""
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("downloads").resolve())
    Path("corpus").mkdir()
    for part in range(2):
        write_rows(Path(f"corpus/train-{part}.jsonl"), [{"content": f"{part} text {i}"} for i in range(60)])
    train = [
        {"source": "hub:corpus:train", "weight": 0.7, "text_field": "content"},
        {"source": "train.jsonl", "weight": 0.3},
    ]
    change("ar", data={"train": train, "token_budget": 3.0e2, "max_length": 32}, trainer={"max_steps": -1})


def test_fit_finds_what_prepare_made_for_every_method_before_any_run_exists(monkeypatch):
    change("ar", model={"chat_template_kwargs": {"inherited": True}})
    names = ("ar", "dlm", "sigma", "pdd", "dlite")
    with monkeypatch.context() as patch:
        patch.setattr("lit_dlm.backbone.model.Backbone.__init__", lambda *_, **__: pytest.fail("a model was built"))
        for index, name in enumerate(names):
            change(name, data={"max_length": 50 + index}, trainer={"max_steps": 1})  # a cache for each
            run(f"prepare --config lab/{name}.yaml --workers 1")
    assert not Path("runs").exists()
    forbid_tokenising(monkeypatch)
    for name in names:
        run(f"fit --config lab/{name}.yaml")


def test_the_fields_and_encoding_of_a_mixtures_sources_reach_prepare_and_fit_alike(monkeypatch, capsys):
    Path("own.csv").write_text("Frage;Lösung\n" + "".join(f"{i} ?;{i}\n" for i in range(12)), encoding="cp1252")
    own = {"source": "own.csv", "weight": 1, "fields": {"prompt": "frage", "answer": "lösung"}, "encoding": "cp1252"}
    change("ar", data={"train": [own, {"source": "train.jsonl", "weight": 1}]}, trainer={"max_steps": 1})
    run("prepare --config lab/ar.yaml --workers 2")
    assert "own.csv: read as prompt/answer, 11 examples" in capsys.readouterr().err
    forbid_tokenising(monkeypatch)
    run("fit --config lab/ar.yaml")
    run("validate --ckpt_path runs/lab-ar")


def test_a_run_that_is_yet_to_be_trained_stands_for_its_config(monkeypatch, capsys):
    change("dlm", model={"backbone": "runs/lab-ar"})
    run("prepare --config lab/dlm.yaml --data.max_length 77 --workers 2")
    assert "taking its tokenizer from lab/ar.yaml" in capsys.readouterr().err
    run("fit --config lab/ar.yaml --trainer.max_steps 1")
    forbid_tokenising(monkeypatch)
    run("prepare --config lab/dlm.yaml --data.max_length 77")
    run("fit --config lab/dlm.yaml --data.max_length 77 --trainer.max_steps 1")


@pytest.mark.parametrize("generation_config", [True, False])
def test_a_models_own_stop_tokens_and_context_reach_the_cache(generation_config, monkeypatch):
    tiny(lit_dlm.Autoregressive, config={"eos_token_id": 5, "max_position_embeddings": 40}).save("start")
    if not generation_config:
        Path("start/generation_config.json").unlink()
    run("prepare --config lab/dlm.yaml --model.backbone start --workers 1")
    forbid_tokenising(monkeypatch)
    run("fit --config lab/dlm.yaml --model.backbone start --trainer.fast_dev_run 1")


def test_a_budget_alone_trains_offline_with_no_warning_and_can_be_raised(mixture, monkeypatch, capsys):
    run("prepare --config lab/ar.yaml --workers 2")
    shutil.rmtree("corpus")
    monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: pytest.fail("the Hub was asked"))
    with warnings.catch_warnings(record=True) as caught:
        run("fit --config lab/ar.yaml")
    assert not [warning for warning in caught if "max_epochs" in str(warning.message)]
    assert "warning" not in capsys.readouterr().err
    # Windows have about 32 tokens and chats 14, so a step of six has 6 / (0.7 / 32 + 0.3 / 14) = 139.
    assert steps_of("runs/lab-ar") == 2
    run("fit --config lab/ar.yaml --data.token_budget 5e2")
    assert "Resuming runs/lab-ar from step 2" in capsys.readouterr().err
    assert steps_of("runs/lab-ar") == 4
    run("validate --ckpt_path runs/lab-ar")


@pytest.mark.slow
def test_an_offline_fit_does_not_even_import_datasets(mixture, monkeypatch):
    run("prepare --config lab/ar.yaml --workers 1")
    shutil.rmtree("corpus")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    code = "import sys, lit_dlm.cli; lit_dlm.cli.main(); assert 'datasets' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, "fit", "--config", "lab/ar.yaml"], check=True, timeout=300)
    assert steps_of("runs/lab-ar") == 2


def test_the_help_is_prepares_own(capsys):
    with pytest.raises(SystemExit):
        run("prepare --help")
    text = " ".join(capsys.readouterr().out.split())
    assert "prepare --config FILE [--workers N]" in text
    assert "trainer.max_steps" not in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--workers 0", "--workers must be 1 or more"),
        ("--model.backbone runs/other", "`fit` that first, or name its config file"),
        ("--data.train missing.jsonl", "no such file"),
        ("--data.train null", "no train data"),
        ("--data.token_budget -1", "token_budget must be at least 1"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, capsys):
    assert message in refused(f"prepare --config lab/dlm.yaml {arguments}", capsys)


def test_a_config_that_starts_from_itself_is_refused(capsys):
    change("dlm", model={"backbone": "lab/dlm.yaml"})
    assert "starts from its own run" in refused("prepare --config lab/dlm.yaml", capsys)
