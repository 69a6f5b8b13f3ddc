"""A training step of each method, as the configs for GPUs take it: its time, its MFU and its slowest kernels."""

from collections.abc import Iterator
from itertools import count

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM, Qwen3Config

from benchmarks.measuring import Comparison, Contender, take_turns
from benchmarks.parts.training import step_of
from benchmarks.subjects import SHAPES
from lit_dlm import Autoregressive, BlockDLM, DLiteDrafter, PDDStudent, SigmaContinuous
from lit_dlm.costs.architecture import Architecture
from lit_dlm.costs.gpus import GPUS, gpu_of
from lit_dlm.data.word_problems import build_tokenizer
from lit_dlm.escaping import for_table_cell
from lit_dlm.extending import Batch, Documents, Method
from lit_dlm.methods.dlite import SingleStage

SLOWEST = 10
# The first shows the compiler the sizes, and the second which of them vary.
WARM_UP = 3


def each_method(
    shape: str, documents: Documents, device: torch.device, rounds: int, **changes: int
) -> Iterator[Comparison]:
    settings = _settings(shape, device, changes)
    sigma, block = SigmaContinuous(**settings), BlockDLM(**settings, block_size=32)
    pair = {"Sigma": _step(sigma, documents, device), "BlockDLM": _step(block, documents, device)}
    times = take_turns(rounds, pair, warm_up=WARM_UP)
    yield _row(f"{shape}: BlockDLM", block, pair["BlockDLM"], times["BlockDLM"], documents)
    yield _row(f"{shape}: Sigma", sigma, pair["Sigma"], times["Sigma"], documents)
    yield Comparison(f"{shape}: Sigma's training step", "BlockDLM's", "ms", *times.values(), at_most=1.25)
    del pair, block
    target, shared = (
        settings.pop("backbone"),
        {key: settings[key] for key in ("activation_checkpointing", "torch_compile")},
    )
    depth = target.config.num_hidden_layers
    yield _measure(f"{shape}: AR", Autoregressive(target, **settings), documents, device, rounds)
    drafter = DLiteDrafter(target, **settings, feature_count=min(10, depth), recipe=SingleStage("stable"))
    yield _measure(f"{shape}: DLite", drafter, documents, device, rounds)
    # Its teacher reads each block 17 times.
    yield _measure(f"{shape}: PDD", PDDStudent(sigma, **shared), documents.select(range(1)), device, rounds)


def block_dlm(shape: str, documents: Documents, device: torch.device, rounds: int, layers: int) -> Iterator[Comparison]:
    model = BlockDLM(**_settings(shape, device, {"num_hidden_layers": layers}), block_size=32)
    yield _measure(f"{layers} layers of {shape}: BlockDLM", model, documents, device, rounds, at_least=0.45)


def plain_text(documents: int, length: int) -> Documents:
    token_ids = torch.randint(10, 250, (documents * length,), generator=torch.Generator().manual_seed(0))
    return Documents(token_ids, torch.ones_like(token_ids, dtype=torch.bool), torch.full((documents,), length))


def _settings(shape: str, device: torch.device, changes: dict[str, int]) -> dict:
    with device:
        stock = AutoModelForCausalLM.from_config(Qwen3Config(**SHAPES[shape] | changes))
    compiled = {"activation_checkpointing": "selective", "torch_compile": device.type == "cuda"}
    return {"backbone": stock, "tokenizer": build_tokenizer(), **compiled}


def _step(model: Method, documents: Documents, device: torch.device) -> Contender:
    in_bf16, seeds = device.type == "cuda", count()
    for weight in model.backbone.parameters() if in_bf16 and model.backbone.is_frozen else ():
        weight.data = weight.data if weight.requires_grad else weight.data.bfloat16()

    def loss() -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=in_bf16, cache_enabled=False):
            return model(Batch(documents, range(len(documents.lengths)), next(seeds)))["loss"]

    return step_of(model.to(device).train(), loss)


def _measure(
    name: str, model: Method, documents: Documents, device: torch.device, rounds: int, at_least: float | None = None
) -> Comparison:
    step = _step(model, documents, device)
    return _row(name, model, step, take_turns(rounds, {name: step}, warm_up=WARM_UP)[name], documents, at_least)


def _row(
    name: str, model: Method, step: Contender, times: list[float], documents: Documents, at_least: float | None = None
) -> Comparison:
    """The ratio is the MFU, by the FLOPs that `plan` counts."""
    device, settings = model.backbone.device, {key: getattr(model, key) for key in model.setting_names()}
    backbone = Architecture.of(model.backbone.transformer.config)
    costs = model.costs(settings, backbone, model.stored_settings, "bf16-mixed", device.type)
    gpu = gpu_of(device)
    at_peak = costs.work(documents, costs.stage_at(1)).flops / (gpu or GPUS["H100"]).bf16_teraflops / 1e9
    work, peer = f"{name}, a training step of {len(documents.token_ids):,} tokens", "this GPU's" if gpu else "an H100's"
    return Comparison(
        work, f"{peer} peak (MFU)", "ms", times, [at_peak] * len(times), at_least, note=_slowest(step, device)
    )


def _slowest(step: Contender, device: torch.device) -> str:
    on_gpu = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        step()
        if on_gpu:
            torch.cuda.synchronize()
    times = {x.key: x.self_device_time_total if on_gpu else x.self_cpu_time_total for x in profiler.key_averages()}
    slowest, total = sorted(times, key=times.__getitem__, reverse=True)[:SLOWEST], sum(times.values()) or 1
    return "<br>".join(f"{times[name] / total:.0%} {for_table_cell(name[:70])}" for name in slowest)
