"""Describes the public surface of whichever lit_dlm is imported.

A release's snapshot is made from that release's own code, and never edited:
`PYTHONPATH=RELEASE:RELEASE/kernels python tests/released/surface.py > tests/released/COMMIT.json`.
"""

import argparse
import dataclasses
import inspect
import json
import re
from contextlib import suppress
from importlib import import_module
from unittest import mock

import torch

PACKAGES = [
    "lit_dlm",
    *(f"lit_dlm.{name}" for name in ("analysis", "callbacks", "extending", "evaluation.harness")),
    *(f"lit_dlm.methods.{name}" for name in ("autoregressive", "block_dlm", "dlite", "pdd", "sigma")),
    "lit_dlm_kernels",
]
ENCODER = "lit_dlm.evaluation.mteb_encoder.MTEBEncoder"


def parameters(function):
    """Each as [name, kind], with its default as a third item if it has one."""
    return [
        [name, parameter.kind.name, *([] if parameter.default is parameter.empty else [spell(parameter.default)])]
        for name, parameter in inspect.signature(function).parameters.items()
    ]


def spell(value):
    """A default. Of settings only the class counts, as their fields are listed with that class and may grow."""
    if dataclasses.is_dataclass(value):
        changed = {f.name: v for f in dataclasses.fields(value) if (v := getattr(value, f.name)) != f.default}
        return f"{type(value).__name__}({', '.join(f'{name}={spell(v)}' for name, v in changed.items())})"
    return re.sub(r" at 0x\w+", "", repr(value))


def members(name, value, only=None):
    if not inspect.isclass(value):
        return {name: parameters(value) if callable(value) else None}
    ours = [base for base in value.__mro__ if base.__module__.startswith("lit_dlm")]
    names = only or {key for base in ours for key in vars(base) if key[0] != "_" or key in ("__init__", "__call__")}
    found = {name: sorted(getattr(value, "__abstractmethods__", ()))}
    for key in sorted(names):
        member = getattr(value, key)
        found[f"{name}.{key}"] = parameters(member) if callable(member) else None
    if dataclasses.is_dataclass(value):
        found |= {f"{name}.{field.name}": None for field in dataclasses.fields(value)}
    return found


def names():
    """Name → a function's parameters, a class's abstract methods, or None for any other value."""
    module, _, encoder = ENCODER.rpartition(".")
    found = members(ENCODER, getattr(import_module(module), encoder))
    for package in map(import_module, PACKAGES):
        for name in package.__all__:
            value = getattr(package, name)
            is_alias = not (inspect.isclass(value) or inspect.isfunction(value))
            found |= members(f"{package.__name__}.{name}", None if is_alias else value)
    return found | handed_out()


def handed_out():
    """What the manual and the example use of the objects that public calls return."""
    model, updates = import_module("lit_dlm").Autoregressive("builtin:qwen3"), []
    session = model.session(max_new_tokens=1)
    result = session.generate([1], stream=updates.append)
    backbone = "forward", "logits", "embed", "cross_entropy", "token_embeddings", "inference", "expect_update"
    return {
        **members("session", type(session), ("generate", "generate_all")),
        **members("update", type(updates[0])),
        **members("stats", type(result.stats)),
        **members("backbone", type(model.backbone), backbone),
    }


def flags():
    """Command → its flags and the names of its positional arguments. The config keys are among the flags."""
    cli, found = import_module("lit_dlm.cli"), {}
    for command in cli.COMMANDS:

        def note(parser, *_, command=command):
            found[command] = sorted({x for action in parser._actions for x in action.option_strings or [action.dest]})

        with mock.patch.object(argparse.ArgumentParser, "print_help", note), suppress(SystemExit):
            cli.main([command, "--help"])
    # The Trainer's settings are Lightning's, and come and go with its versions.
    return {
        command: [flag for flag in listed if not flag.startswith("--trainer.")] for command, listed in found.items()
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    sections = {"names": names(), "flags": flags()}
    lines = {
        title: ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(section.items()))
        for title, section in sections.items()
    }
    print("{" + ",\n".join(f'"{title}": {{\n{text}\n}}' for title, text in lines.items()) + "}")
