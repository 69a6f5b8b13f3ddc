import json
from pathlib import Path

import torch
import yaml

from tests.cli.shell import events, weights


def command(method, folder, *callbacks, flags=""):
    """`fit` into this folder, with callbacks that are given as (class, arguments)."""
    listed = [{"class_path": f"lit_dlm.callbacks.{name}", "init_args": arguments} for name, arguments in callbacks]
    Path(f"{folder}.yaml").write_text(yaml.safe_dump({"trainer": {"callbacks": listed or None}}))
    start = {"dlite": "target", "dlm": "backbone", "sigma": "backbone"}[method]
    return (
        f"fit --config lab/{method}.yaml --config {folder}.yaml --model.{start} runs/lab-ar "
        f"--trainer.default_root_dir {folder} {flags}"
    )


def last_values(folder, prefix):
    log = events(folder)
    tags = [tag for tag in log.Tags()["scalars"] if tag.startswith(prefix)]
    return {tag.removeprefix(prefix): log.Scalars(tag)[-1].value for tag in tags}


def figures_in(path):
    return json.loads(Path(path).read_text())["figures"]


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)
