"""Running commands, and reading what they leave behind."""

import shlex
from importlib import import_module
from pathlib import Path

import pytest
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lit_dlm.cli import main
from lit_dlm.program import program
from lit_dlm.storage import source_code


def run(command):
    main(shlex.split(command))


def suggested(errors):
    """The command in the last line, without the program's name."""
    return errors.splitlines()[-1].removeprefix(f"Next: {program()} ")


def figures_of(arguments):
    """What `test` or `validate` measured."""
    return import_module(f"lit_dlm.cli.commands.{arguments[0]}").main(arguments)


def refused(command, capsys):
    """The error of a command that must fail with one line."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        run(command)
    assert stop.value.code == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert message.startswith("error: ")
    return message


def assert_warns_only_of_other_code(command, output, capsys, monkeypatch):
    """The command keeps its finished output, with a warning once the source has changed."""
    run(command)
    run(command)
    assert "other source code" not in capsys.readouterr().err
    before = Path(output).read_bytes()
    monkeypatch.setattr(source_code, "FINGERPRINT", "edited")
    run(command)
    assert f"{output} has results of other source code" in capsys.readouterr().err
    assert Path(output).read_bytes() == before


def weights(run_folder):
    return {
        name: tensor
        for file in Path(run_folder, "model").glob("*.safetensors")
        for name, tensor in load_file(file).items()
    }


def events(run_folder):
    return EventAccumulator(f"{run_folder}/tensorboard").Reload()


def curves(run_folder):
    logged = events(run_folder)
    return {tag: {event.step: event.value for event in logged.Scalars(tag)} for tag in logged.Tags()["scalars"]}


def curve(run_folder, tag):
    return {event.step: event.value for event in events(run_folder).Scalars(tag)}
