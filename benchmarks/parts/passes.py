"""Single decoding passes over a cached prompt, with their logits."""

import inspect
from collections.abc import Iterator

import torch
from transformers import DynamicCache

from benchmarks.measuring import Comparison, Contender, take_turns
from benchmarks.subjects import Subject, check_graphs
from lit_dlm.backbone.kv.pages import PagePool, pages_for
from lit_dlm.data.chat.codec import Codec
from lit_dlm.engine.row import Request, Row
from lit_dlm.engine.scheduling.groups import Group
from lit_dlm.engine.stepping.stepper import Stepper
from lit_dlm.methods.block_dlm import ThresholdSampler
from lit_dlm.methods.block_dlm.decoding import BlockStepper, DenoiserSettings
from lit_dlm.methods.sigma import DiffusionSampler
from lit_dlm.methods.sigma.denoiser import Denoiser
from lit_dlm.methods.sigma.steppers.blocks import DiffusionStepper
from lit_dlm.methods.sigma.steppers.window import plan_pass

PROMPT = 128


def prefilled(subject: Subject, stepper: Stepper) -> tuple[Group, Row]:
    group, codec = Group(stepper, PagePool(pages_for(2 * PROMPT))), Codec(subject.tokenizer, stop_token_ids=[])
    request = Request(subject.tokens(PROMPT), seed=0)
    row = Row(request, slot=0, reused=0, limit=2 * PROMPT, sampler=stepper.sampler, codec=codec)
    group.prefill([row], PROMPT)
    return group, row


def block_pass(subject: Subject, size: int, rounds: int, *, at_least: float) -> Iterator[Comparison]:
    """A whole step of ours, on a block that is all masks."""
    stepper = BlockStepper(subject.backbone, ThresholdSampler(), DenoiserSettings(size, 0, token_shift=False))
    with torch.inference_mode():
        group, row = prefilled(subject, stepper)
        token_ids = torch.tensor([subject.tokens(PROMPT + size)], device=subject.stock.device)
        past = DynamicCache(config=subject.stock.config)
        # transformers renamed this within the versions that we support.
        cached = {
            "cache" if "cache" in inspect.signature(subject.stock.forward).parameters else "past_key_values": past
        }
        subject.stock(token_ids[:, :PROMPT], **cached)

        def ours() -> None:
            row.tokens, row.state = row.tokens[:PROMPT], None
            group.step([row], batch_size=1)

        def theirs() -> None:
            subject.stock(token_ids[:, PROMPT:], **cached)
            past.crop(-size)

        found = take_turns(rounds, {"ours": ours, "theirs": theirs}, warm_up=2)
    work = f"One BlockDLM pass of {size} tokens"
    yield Comparison(work, "a cached transformers forward", "ms", *found.values(), at_least=at_least)


def guided_pass(subject: Subject, size: int, rounds: int, *, against_unguided: bool = False) -> Iterator[Comparison]:
    backbone = subject.backbone
    denoiser = Denoiser(backbone.token_embeddings, 16, (-3, 6)).to(backbone.device)

    def passes(guidance: float, *branches: tuple[bool, ...]) -> Contender:
        stepper = DiffusionStepper(backbone, DiffusionSampler(guidance=guidance), denoiser, size)
        group, row = prefilled(subject, stepper)
        readings = [plan_pass(group.cache, [row], size, sees_prefix) for sees_prefix in branches]
        z = torch.randn(1, size, denoiser.latent_size, dtype=torch.float64, device=backbone.device)

        def run() -> None:
            for reading in readings:
                stepper.launch(stepper._pass, *reading, z, stepper.grid[0], z, stepper._means)
            check_graphs(stepper.launch)

        return run

    with backbone.inference():
        other = passes(1, (True,)) if against_unguided else passes(1, (True,), (False,))
        found = take_turns(rounds, {"packed": passes(4, (True, False)), "other": other}, warm_up=2)
    peer, target = ("an unguided pass", {"at_most": 1.05}) if against_unguided else ("two passes", {"at_least": 1.2})
    yield Comparison(f"One guided Sigma pass, block {size}", peer, "ms", *found.values(), **target)
