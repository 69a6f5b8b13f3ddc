"""Whole answers, against `transformers.generate`. Every figure is milliseconds per new token."""

import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks.measuring import Comparison, Contender, now, take_turns
from benchmarks.subjects import Subject, check_graphs
from lit_dlm import Sampler
from lit_dlm.backbone.layout import Layout
from lit_dlm.engine.stepping.lasting import NextTokenStepper
from lit_dlm.engine.stepping.stepper import Stepper
from lit_dlm.methods.block_dlm import FixedCountSampler
from lit_dlm.methods.block_dlm.decoding import BlockStepper, DenoiserSettings

PROMPT, BLOCK = 128, 16
STOCK = "`transformers.generate`"


class Answerer:
    """Our answers to one prompt. The session lasts, so that graphs are recorded once, as in a long `predict`."""

    def __init__(self, subject: Subject, stepper: Stepper, *, prefill: bool) -> None:
        self.session, self.prompt, self.prefill = subject.session(stepper), subject.tokens(PROMPT), prefill
        self.stepper, self.decode_times = stepper, list[float]()

    def __call__(self) -> float:
        if self.prefill:
            self.prompt = [*self.prompt[1:], self.prompt[0]]  # so that its beginning is not in the cache
        started = now()
        stats = self.session.generate(self.prompt).stats
        check_graphs(self.stepper.launch)
        self.decode_times.append(1000 * stats.decode_time / (stats.new_tokens - 1))
        return (now() - started) / stats.new_tokens


def stock_answerer(subject: Subject, count: int, *, prefill: bool, **settings: Any) -> Contender:
    prompt = torch.tensor([subject.tokens(PROMPT)], device=subject.stock.device)

    def answer() -> float:
        marks = [now()]

        def mark_the_prefills_end(_: Tensor, scores: Tensor) -> Tensor:
            marks.extend([now()] if len(marks) == 1 else [])
            return scores

        subject.stock.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            min_new_tokens=count,
            max_new_tokens=count,
            logits_processor=[mark_the_prefills_end],
            **settings,
        )
        return (now() - marks[0]) / count if prefill else (now() - marks[1]) / (count - 1)

    return answer


def one_prompt(subject: Subject, count: int, rounds: int, *, cpu_targets: bool, **stock: Any) -> Iterator[Comparison]:
    backbone, denoiser = subject.backbone, DenoiserSettings(BLOCK, mask_token_id=0, token_shift=False)
    plain = Answerer(subject, NextTokenStepper(backbone, Sampler(max_new_tokens=count)), prefill=True)
    blocks = BlockStepper(backbone, FixedCountSampler(max_new_tokens=count, tokens_per_step=4), denoiser)
    contenders = {
        "AR": plain,
        "memory": subject.weight_reader(),
        "stock": stock_answerer(subject, count, prefill=True, **stock),
        "blocks": Answerer(subject, blocks, prefill=False),
        "stock, decoding": stock_answerer(subject, count, prefill=False, **stock),
    }
    # Twice, as a cache is allocated in the first call, and transformers may compile in the second.
    found = take_turns(rounds, contenders, warm_up=1 + bool(stock))
    floor, step = statistics.median(found["memory"]), statistics.median(plain.decode_times[-rounds:])
    peer = STOCK + ", static cache" * bool(stock)
    yield Comparison(
        f"AR, batch 1, prompt of {PROMPT}, {count} new tokens",
        peer,
        "ms/token",
        found["AR"],
        found["stock"],
        at_least=1.6 if cpu_targets else None,
        note=f"A step takes {step:.3g} ms. Reading the weights in {backbone.dtype} takes {floor:.3g} ms",
    )
    yield Comparison(
        "BlockDLM after prefill, a fixed 4 tokens a step",
        peer,
        "ms/token",
        found["blocks"],
        found["stock, decoding"],
        at_least=3 if cpu_targets else None,
    )


def many_prompts(subject: Subject, prompts: list[list[int]], count: int, rounds: int) -> Iterator[Comparison]:
    size, end, answers = 16, subject.tokenizer.eos_token_id, {}

    def ours() -> float:
        started = now()
        stepper = NextTokenStepper(subject.backbone, Sampler(max_new_tokens=count))
        answers["ours"] = [x.token_ids for x in subject.session(stepper, size, stops=True).generate_all(wanted)]
        return (now() - started) / sum(map(len, answers["ours"]))

    def theirs() -> float:
        started, answers["theirs"] = now(), []
        for first in range(0, len(wanted), size):
            inputs = subject.tokenizer.pad(
                {"input_ids": wanted[first : first + size]}, padding_side="left", return_tensors="pt"
            )
            output = subject.stock.generate(**inputs, do_sample=False, max_new_tokens=count, eos_token_id=end)
            for row in output[:, inputs["input_ids"].shape[1] :].tolist():
                answers["theirs"].append(row[: row.index(end) + 1] if end in row else row)
        return (now() - started) / sum(map(len, answers["theirs"]))

    wanted = prompts[:2]
    take_turns(0, {"ours": ours, "theirs": theirs})
    wanted = prompts
    found = take_turns(rounds, {"ours": ours, "theirs": theirs}, warm_up=0)
    same = sum(a == b for a, b in zip(answers["ours"], answers["theirs"], strict=True))
    work = f"AR, {len(prompts)} prompts of unequal length, batch {size}, up to {count} new tokens"
    note = f"{same} identical answers. Ours reads the chat template's common prefix once"
    yield Comparison(work, STOCK, "ms/token", *found.values(), at_least=2, note=note)


def int8(subject: Subject, prompts: list[list[int]], count: int, rounds: int) -> Iterator[Comparison]:
    backbone = subject.backbone
    exact, rounded = (NextTokenStepper(backbone, Sampler(max_new_tokens=count, int8=on)) for on in (False, True))
    contenders = {"int8": Answerer(subject, rounded, prefill=True), "fp32": Answerer(subject, exact, prefill=True)}
    found, same, laws = take_turns(rounds, contenders), 0, {"packed": [], "int8": []}
    for prompt in prompts:
        answer, other = (subject.session(x, stops=True).generate(prompt).token_ids for x in (exact, rounded))
        same += answer == other
        text = torch.tensor(prompt + answer[:-1])
        for weights, seen in laws.items():
            with backbone.inference(weights):
                hidden = backbone(text, Layout.causal(torch.arange(len(text))))[-len(answer) :]
                seen.append(backbone.logits(hidden).log_softmax(-1))
    p, q = map(torch.cat, laws.values())
    note = (
        f"On the unrounded answers, KL {(p.exp() * (p - q)).sum(-1).mean():.4f} nats and the same argmax at "
        f"{(p.argmax(-1) == q.argmax(-1)).float().mean():.1%} of tokens; {same} of {len(prompts)} answers identical"
    )
    yield Comparison("AR with int8 weights, batch 1", "ours unrounded", "ms/token", *found.values(), note=note)
