"""`demo`: train the tiny configs, and compare them on problems that they have not seen."""

import argparse
import json
import logging
from pathlib import Path
from typing import Any

from lit_dlm.cli import program
from lit_dlm.cli.commands import CLI
from lit_dlm.cli.configs import locate_config, read_config
from lit_dlm.cli.console import quiet
from lit_dlm.storage.atomic import replacing

log = logging.getLogger(__name__)

RESULTS = Path("runs/demo/results.json")
HEADER = f"{'method':<16}{'setting':<28}{'accuracy':>9}{'TPF':>7}{'tokens/s':>10}"


def main(args: list[str]) -> None:
    parser = argparse.ArgumentParser(prog=f"{program()} demo", description=__doc__)
    parser.add_argument("--config", default="demo", help="What to train and compare. See configs/demo.yaml.")
    plan = read_config(locate_config(parser.parse_args(args[1:]).config))
    rows = []
    for entry in plan["runs"]:
        trained = CLI(["fit", "--config", entry["config"]], before_training=lambda _: None)
        method = type(trained.model).__module__.removeprefix("lit_dlm.methods.").partition(".")[0]
        for setting, overrides in entry["settings"].items():
            flags = [f"--{key}={value}" for key, value in {**plan["test"], **overrides}.items()]
            with quiet():
                tested = CLI(["test", "--ckpt_path", str(trained.run_folder.path), *flags])
            figures = {name: tested.figures[f"test/{name}"] for name in ("accuracy", "tpf", "tokens_per_second")}
            rows.append({"method": method, "setting": setting, **figures})
            log.info(_line(rows[-1]))
    with replacing(RESULTS) as partial:
        partial.write_text(json.dumps(rows, indent=2) + "\n")
    problems = len(tested.datamodule.prompts("test"))
    print(f"\nOn {problems} unseen problems, at batch size {tested.datamodule.batch_size}:\n")
    print("\n".join([HEADER, *map(_line, rows)]))
    print(
        f"\nTPF is tokens per forward pass. The rows are in {RESULTS}; `tensorboard --logdir runs` shows the training."
    )


def _line(row: dict[str, Any]) -> str:
    return "{method:<16}{setting:<28}{accuracy:>9.1%}{tpf:>7.2f}{tokens_per_second:>10,.0f}".format(**row)
