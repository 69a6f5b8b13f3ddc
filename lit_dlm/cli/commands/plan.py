"""Estimate the parameters, memory per GPU, steps and GPU-hours of `fit` with the same arguments.

It reads the model's config.json, and needs no weights, data or GPU. `fit --help` lists the settings.
"""

import math
from argparse import Namespace
from dataclasses import dataclass
from functools import partial

import torch

from lit_dlm.backbone.families import context_length_of
from lit_dlm.cli.flags import Flags
from lit_dlm.config.parsed import Parsed
from lit_dlm.console import suggest
from lit_dlm.costs.gpus import GPUS
from lit_dlm.costs.memory import memory_by_part
from lit_dlm.costs.method import Costs
from lit_dlm.costs.work import Work
from lit_dlm.data.batching.batch import Documents
from lit_dlm.errors import require
from lit_dlm.runs.planning.planned_model import PlannedModel, planned_model
from lit_dlm.runs.planning.planned_run import PlannedRun

GIB = 2**30
USABLE_MEMORY = 0.9  # the rest is for CUDA's context, NCCL's buffers and fragmentation


@dataclass(frozen=True)
class Plan:
    model: PlannedModel
    run: PlannedRun
    length: int  # of an example

    @classmethod
    def of(cls, fit_arguments: list[str], examples: int | None = None) -> "Plan":
        fit = Parsed(["fit", *fit_arguments])
        run = PlannedRun(fit.settings.trainer, fit.data_module(), examples)
        model = planned_model(fit, run)
        model.method.check_splitting(run.ranks_per_sequence, model.costs.backbone.config.num_attention_heads)
        model.costs.ranks_per_sequence = run.ranks_per_sequence
        return cls(model, run, min(run.data.max_length, context_length_of(model.costs.backbone.config)))

    def parameters(self) -> tuple[int, int]:
        """All, and those that train."""
        weights = self.model.costs.weights()
        return sum(part.count for part in weights), sum(part.count for part in weights if part.role != "frozen")

    def memory(self) -> dict[str, float]:
        """Bytes on one GPU by part, in the stage that needs the most."""
        costs, run = self.model.costs, self.run
        of_pass = partial(memory_by_part, compute_bytes=costs.compute_bytes, ranks=run.ranks, shard_size=run.shard_size)
        by_stage = [of_pass(costs.weights(), work) for _, work in self.passes()]
        return max(by_stage, key=lambda parts: sum(parts.values()))

    def passes(self) -> list[tuple[float, Work]]:
        """Each stage's share of the steps, and the work of its largest pass."""
        lengths = torch.full((self.run.examples_per_pass,), self.length)
        token_ids = torch.zeros(int(lengths.sum()), dtype=torch.int64)
        documents = Documents(token_ids, torch.ones_like(token_ids, dtype=torch.bool), lengths)
        return [(share, self.model.costs.work(documents, stage)) for stage, share in self.model.costs.stages().items()]


def main(args: list[str]) -> None:
    usage = "%(prog)s --config FILE [--config configs/trainer/fsdp.yaml] [--key value ...] [options]"
    add = (parser := Flags("plan", __doc__, usage=usage)).add_argument
    add("--gpu", default="H100", choices=GPUS, metavar="NAME", help="One of %(choices)s. Default: H100.")
    add("--efficiency", default=0.4, type=float, help="The share of its peak that is reached. Default: 0.4.")
    add("--examples", type=int, help="How many the training data has, which turns max_epochs into steps.")
    options, fit_arguments = parser.parse_known_args(args[1:])
    require(0 < options.efficiency <= 1, f"--efficiency must be above 0 and at most 1, not {options.efficiency}.")
    require(options.examples is None or options.examples >= 1, "--examples must be at least 1.")
    plan = Plan.of(fit_arguments, options.examples)
    sections = {
        f"{plan.model.method.__name__} on {', from '.join(plan.model.lineage)}": _size(plan),
        "Memory per GPU, in GiB": _memory(plan, options.gpu),
        "Time": _time(plan, options),
    }
    for title, rows in sections.items():
        print(title, *(f"  {name:<21}{value}" for name, value in rows.items()), sep="\n")
    print("Assumptions", *(f"  {line}" for line in _assumptions(plan, options)), sep="\n")
    if plan.run.data.train:
        suggest("prepare", *fit_arguments)


def _size(plan: Plan) -> dict[str, str]:
    run, (total, trained) = plan.run, plan.parameters()
    strategy = f", FSDP in groups of {run.shard_size}" if run.shard_size else ", DDP" if run.ranks > 1 else ""
    split = f", split among {run.ranks_per_sequence}" if run.ranks_per_sequence > 1 else ""
    return {
        "parameters": f"{total:,}",
        "trained": f"{trained:,}",
        "GPUs": f"{run.ranks}{strategy}, {run.precision}",
        "step": f"{run.batch_size:,} × {plan.length:,} tokens",
        "passes on a GPU": f"{run.accumulation}, of {run.examples_per_pass:,} × {plan.length:,} tokens{split}",
    }


def _memory(plan: Plan, gpu: str) -> dict[str, str]:
    parts = {name: size / GIB for name, size in plan.memory().items()}
    total, room = sum(parts.values()), GPUS[gpu].memory_gib
    verdict = "fits" if total <= USABLE_MEMORY * room else "DOES NOT FIT"
    rows = {name: f"{size:7.2f}" for name, size in parts.items()}
    return {**rows, "total": f"{total:7.2f}  {verdict} the {gpu}'s {room}"}


def _time(plan: Plan, options: Namespace) -> dict[str, str]:
    run, gpu, passes = plan.run, GPUS[options.gpu], plan.passes()
    per_pass, all_fp32 = run.examples_per_pass * plan.length, run.precision == "32-true"
    flops = sum(share * work.flops for share, work in passes) / per_pass
    at_peak = sum(share * gpu.seconds_at_peak(work, all_fp32=all_fp32) for share, work in passes)
    # A step waits for its largest passes, also where the batch does not divide evenly.
    gpu_seconds = at_peak / options.efficiency * run.accumulation * run.ranks / run.ranks_per_sequence
    per_step, steps = run.batch_size * plan.length, run.steps(plan.length)
    rows = {
        "GFLOPs per token": f"{flops / 1e9:.3g}",
        "tokens/s": f"{per_step / gpu_seconds * run.ranks:,.0f}",
        "MFU": f"{flops * per_step / gpu_seconds / (gpu.bf16_teraflops * 1e12):.0%}",
    }
    if steps is None:
        hours = gpu_seconds / 3600 * math.ceil(run.epochs * 1e6 / run.batch_size)
        return rows | {"steps": "set by the data: give --examples", "GPU-hours": f"{hours:,.0f} for a million examples"}
    hours = gpu_seconds / 3600 * steps
    rows |= {"steps": f"{steps:,}", "tokens": f"{steps * per_step:,}"}
    return rows | {"GPU-hours": f"{hours:,.1f}, which is {hours / run.ranks:,.1f} hours"}


def _assumptions(plan: Plan, options: Namespace) -> list[str]:
    gpu, method = GPUS[options.gpu], plan.model.method
    lines = [
        f"Every example is one document of {plan.length:,} tokens, all scored. Shorter ones cost less.",
        f"The {options.gpu} reaches {options.efficiency:.0%} of its peaks, {gpu.bf16_teraflops:g} TFLOP/s in bf16 and "
        f"{gpu.fp32_teraflops:g} in fp32, with communication and recomputation.",
        f"Memory counts tensors only, and fits if it leaves {1 - USABLE_MEMORY:.0%} free.",
        "Layers are dense, with no sliding window. Validation, samples and saving are free.",
    ]
    if plan.run.epochs and plan.run.examples is None and plan.run.steps(plan.length):
        lines.append("trainer.max_epochs does not end the run sooner: give --examples to find out.")
    if getattr(plan.model.costs.settings, "float8", False):
        lines.append("float8 is counted as bf16.")
    if method.costs.work is Costs.work:
        lines.append(f"{method.__name__} costs what next-token training does.")
    return lines
