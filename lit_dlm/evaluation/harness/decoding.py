"""Timed answers through the engine, and the figures that come of them."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tqdm import tqdm

from lit_dlm.engine.results import Generation, Stats
from lit_dlm.engine.row import make_requests
from lit_dlm.engine.sampler import Sampler
from lit_dlm.evaluation.harness.protocol import Model
from lit_dlm.evaluation.metrics import Ratios
from lit_dlm.evaluation.outcomes import costs

WARM_UP_PROMPT, WARM_UP_ANSWER = 64, 8


@dataclass(frozen=True)
class Answer:
    generation: Generation
    seconds: float  # since the answer before it, so that they add up to the wall time
    target: "Answer | None" = None  # the same model's answer without drafts


def decode(model: Model, sampler: Sampler, prompts: Sequence[list[int]], batch_size: int) -> Iterator[Generation]:
    seed = model.decoding_seed if sampler.seed is None else sampler.seed
    return model.loop(sampler, min(batch_size, len(prompts))).run(make_requests(prompts, seed))


def answer(model: Model, sampler: Sampler, prompts: Sequence[list[int]], batch_size: int, task: str) -> list[Answer]:
    """If the model turns out to draft, its target then answers the same prompts alone."""
    answers = _timed(model, sampler, prompts, batch_size, task)
    if not any(_verified(own.generation.stats)[1] for own in answers):
        return answers
    alone = _timed(model, sampler.plain(), prompts, batch_size, f"{task}, target alone")
    return [replace(own, target=target) for own, target in zip(answers, alone, strict=True)]


def speed_figures(answers: Sequence[Answer]) -> dict[str, float]:
    ratios = Ratios()
    for own in answers:
        ratios.update(costs(own.generation, own.seconds))
    pairs = [(own, own.target) for own in answers if own.target]
    return ratios.compute() | (_against_target(*zip(*pairs, strict=True)) if pairs else {})


def _against_target(ours: Sequence[Answer], alone: Sequence[Answer]) -> dict[str, float]:
    tokens, rounds = map(sum, zip(*(_verified(own.generation.stats) for own in ours), strict=True))
    same = [own.generation.token_ids == other.generation.token_ids for own, other in zip(ours, alone, strict=True)]
    figures = {
        "tau": tokens / rounds,
        "speed_up": _speed(ours) / _speed(alone),
        "same_as_target": sum(same) / len(same),
    }
    # A drafter's first token comes alone. A model that drafts for itself has a whole round in that time.
    if sum(own.generation.stats.new_tokens for own in ours) > tokens and _decode_speed(ours) and _decode_speed(alone):
        figures["decode_speed_up"] = _decode_speed(ours) / _decode_speed(alone)
    return figures


def _verified(stats: Stats) -> tuple[int, int]:
    """The tokens that verifications gave, and their number."""
    records = stats.speculation.values()
    return sum(record.tokens for record in records), sum(record.rounds for record in records)


def _speed(answers: Sequence[Answer]) -> float:
    return sum(own.generation.stats.new_tokens for own in answers) / sum(own.seconds for own in answers)


def _decode_speed(answers: Sequence[Answer]) -> float:
    """From the first token on, which leaves the prefill out. It is 0 if no answer got further."""
    stats = [own.generation.stats for own in answers if own.generation.stats.decode_time > 0]
    return sum(own.new_tokens - 1 for own in stats) / sum(own.decode_time for own in stats) if stats else 0.0


def _timed(model: Model, sampler: Sampler, prompts: Sequence[list[int]], batch_size: int, label: str) -> list[Answer]:
    # The first use packs the weights and builds kernels, which should not count against whoever goes first.
    start = prompts[0][: min(WARM_UP_PROMPT, model.context_length // 2)]
    next(decode(model, replace(sampler, max_new_tokens=WARM_UP_ANSWER), [start], 1))
    answers, generations = [], decode(model, sampler, prompts, batch_size)
    for _ in tqdm(prompts, desc=label, leave=False, disable=None):
        started = time.perf_counter()
        answers.append(Answer(next(generations), time.perf_counter() - started))
    return answers
