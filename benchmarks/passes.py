"""Single decoding passes over a cached prompt, with their logits."""

import inspect
import statistics
from collections.abc import Iterator

import torch
from transformers import DynamicCache

from benchmarks.measuring import Comparison, Contender, take_turns
from benchmarks.subjects import Subject, check_graphs
from lit_dlm.backbone.cache import KVCache
from lit_dlm.data.codec import Codec
from lit_dlm.decoding.row import Request, Row
from lit_dlm.decoding.stepper import Stepper
from lit_dlm.methods.block_dlm import ThresholdSampler
from lit_dlm.methods.block_dlm.decoding import BlockStepper
from lit_dlm.methods.block_dlm.decoding import Denoiser as Masked
from lit_dlm.methods.sigma import DiffusionSampler
from lit_dlm.methods.sigma.decoding import DiffusionStepper
from lit_dlm.methods.sigma.denoiser import Denoiser

PROMPT = 128


def prefilled(subject: Subject, stepper: Stepper) -> tuple[KVCache, Row]:
    cache, codec = KVCache(1, 0), Codec(subject.tokenizer, stop_token_ids=[])
    request = Request(subject.tokens(PROMPT), seed=0)
    row = Row(request, slot=0, reused=0, limit=2 * PROMPT, sampler=stepper.sampler, codec=codec)
    stepper.launch.bind(cache, 2 * PROMPT + stepper.scratch)
    stepper.prefill(cache, [row], [PROMPT])
    return cache, row


def block_pass(
    subject: Subject, size: int, rounds: int, *, at_least: float | None = None, compile: bool = False
) -> Iterator[Comparison]:
    """A whole step of ours, on a block that is all masks."""
    stepper = BlockStepper(subject.backbone, ThresholdSampler(compile=compile), Masked(size, 0, token_shift=False))
    with subject.backbone.inference("plain" if compile else "packed"):
        cache, row = prefilled(subject, stepper)
        token_ids = torch.tensor([subject.tokens(PROMPT + size)], device=subject.stock.device)
        past = DynamicCache(config=subject.stock.config)
        # transformers renamed this within the versions that we support.
        cached = {
            "cache" if "cache" in inspect.signature(subject.stock.forward).parameters else "past_key_values": past
        }
        subject.stock(token_ids[:, :PROMPT], **cached)

        def ours() -> None:
            row.tokens, row.state = row.tokens[:PROMPT], None
            stepper.step(cache, [row])

        def theirs() -> None:
            subject.stock(token_ids[:, PROMPT:], **cached)
            past.crop(-size)

        found = take_turns(rounds, {"ours": ours, "theirs": theirs}, warm_up=2)
    check_graphs(stepper)
    work, note = f"One BlockDLM pass of {size} tokens" + ", compiled" * compile, ""
    if (subject.name, size) == ("Qwen3-8B", 32):
        note = "The H100 target is 8 ms" + ", missed" * (statistics.median(found["ours"]) > 8)
    yield Comparison(work, "a cached transformers forward", "ms", *found.values(), at_least=at_least, note=note)


def guided_pass(subject: Subject, size: int, rounds: int, *, against_unguided: bool = False) -> Iterator[Comparison]:
    backbone = subject.backbone
    denoiser = Denoiser(backbone.token_embeddings, 16, (-3, 6)).to(backbone.device)

    def passes(guidance: float, *branches: tuple[bool, ...]) -> Contender:
        stepper = DiffusionStepper(backbone, DiffusionSampler(guidance=guidance), denoiser, size)
        cache, row = prefilled(subject, stepper)
        window = stepper.open_window(cache, [row])
        z = window.noise()

        def run() -> None:
            for sees_prefix in branches:
                stepper.read(window, z, 0, None, stepper._means, sees_prefix=sees_prefix)
            check_graphs(stepper)

        return run

    with backbone.inference():
        other = passes(1, (True,)) if against_unguided else passes(1, (True,), (False,))
        found = take_turns(rounds, {"packed": passes(4, (True, False)), "other": other}, warm_up=2)
    peer, target = ("an unguided pass", {"at_most": 1.05}) if against_unguided else ("two passes", {"at_least": 1.2})
    yield Comparison(f"One guided Sigma pass, block {size}", peer, "ms", *found.values(), **target)
