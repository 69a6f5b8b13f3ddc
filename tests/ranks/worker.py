"""Runs many commands in one process, so that a job of several ranks starts only once. See `job`."""

import io
import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import torch
from lightning import Trainer

import tests.conftest  # noqa: F401
from lit_dlm import AdamW, ranks
from lit_dlm.backbone.model import Backbone
from lit_dlm.cli import main
from lit_dlm.methods.hooks import TrainerHooks
from lit_dlm.training.distributed import sharding
from lit_dlm.training.gradients import GradientGate
from tests.tiny import ROOT


def job(folder, commands, count=2):
    """`commands` maps a name to a command line and the names of the probes around it. Returns, by name, each
    rank's exit status and output."""
    Path(folder, "job.json").write_text(json.dumps(commands))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*launcher, f"--nproc-per-node={count}", "-m", "tests.ranks.worker"],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    reports = [json.loads(Path(folder, f"report-{rank}.json").read_text()) for rank in range(count)]
    return {name: [report[name] for report in reports] for name in commands}


def execute(name, command, *probes):
    output, status = io.StringIO(), 0
    with redirect_stderr(output), redirect_stdout(output), _all(name, probes):
        try:
            main(shlex.split(command))
        except SystemExit as stop:
            status = stop.code
    return {"status": status, "output": output.getvalue()}


@contextmanager
def _all(name, probes):
    if not probes:
        yield
        return
    probe, *arguments = probes[0].split()
    with globals()[probe](name, *map(int, arguments)), _all(name, probes[1:]):
        yield


def sgd(_):
    """Adam would blow the rounding error of a gradient near zero up to a whole step."""
    return mock.patch.object(AdamW, "build", lambda self, groups, fused: torch.optim.SGD(groups, lr=1.0))


@contextmanager
def gradients(name):
    """Writes each step's gradient, before clipping, to `<name>.pt`."""
    steps, gate = [], GradientGate.__call__

    def recording(self, parameters, *rest):
        parameters = list(parameters)
        grads = [torch.zeros(p.shape) if p.grad is None else p.grad for p in parameters]
        steps.append([(grad.full_tensor() if hasattr(grad, "full_tensor") else grad).clone() for grad in grads])
        return gate(self, parameters, *rest)

    with mock.patch.object(GradientGate, "__call__", recording):
        yield
    if ranks.rank() == 0:
        torch.save(steps, f"{name}.pt")


def _in_training_step(act):
    step = TrainerHooks.training_step

    def training_step(self, batch):
        if ranks.rank() == ranks.count() - 1:
            act(self)
        return step(self, batch)

    return mock.patch.object(TrainerHooks, "training_step", training_step)


def signalled(_, number, step):
    """The last rank alone gets a signal in the first pass of this step."""
    sent = []

    def send(module):
        if module.global_step + 1 == step and not sent:
            sent.append(os.kill(os.getpid(), signal.Signals(number)))

    return _in_training_step(send)


def infinite_loss(_, first, last):
    """In these steps the last rank's loss is infinite, though its gradient is as usual."""

    def spoil(module):
        if first <= module.global_step + 1 <= last:

            def once(module, _, terms):
                hook.remove()
                return {**terms, "loss": terms["loss"] + torch.inf}

            hook = module.register_forward_hook(once)

    return _in_training_step(spoil)


def without_inductor(_):
    compile = torch.compile
    return mock.patch.object(torch, "compile", lambda *args, **more: compile(*args, **more, backend="aot_eager"))


@contextmanager
def layout(name):
    """Writes the dtype and the local share of every parameter after training to `<name>.json`."""
    fit = Trainer.fit

    def recording(self, model, *args, **more):
        fit(self, model, *args, **more)
        local = {key: p.to_local() if hasattr(p, "to_local") else p for key, p in model.named_parameters()}
        found = {key: [str(p.dtype), local[key].numel() / max(1, p.numel())] for key, p in model.named_parameters()}
        if ranks.rank() == 0:
            Path(f"{name}.json").write_text(json.dumps(found))

    with mock.patch.object(Trainer, "fit", recording):
        yield


def short_passes(_, tokens):
    return mock.patch.object(Backbone, "own_pass_tokens", tokens)


@contextmanager
def held(name):
    """Writes to `<name>-<rank>.json` the most of the target's layers that were whole at once, the passes through it,
    and the numbers that were gathered for saving."""
    found, targets = {"layers": 0, "passes": 0, "saved": 0}, []
    configure, whole = TrainerHooks.configure_model, sharding.whole

    def configuring(self):
        configure(self)
        targets.append(self.backbone.transformer.model.layers)

    def count(module, *_):
        for layers in targets:
            gathered = sum(not hasattr(next(layer.parameters()), "to_local") for layer in layers)
            found["layers"] = max(found["layers"], gathered)
            found["passes"] += module is layers[0].mlp

    def gathering(tensor):
        found["saved"] += tensor.numel()
        return whole(tensor)

    with (
        mock.patch.object(TrainerHooks, "configure_model", configuring),
        mock.patch.object(sharding, "whole", gathering),
        torch.nn.modules.module.register_module_forward_hook(count),
    ):
        yield
    Path(f"{name}-{ranks.rank()}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    report = {name: execute(name, *entry) for name, entry in json.loads(Path("job.json").read_text()).items()}
    Path(f"report-{os.environ['RANK']}.json").write_text(json.dumps(report))
