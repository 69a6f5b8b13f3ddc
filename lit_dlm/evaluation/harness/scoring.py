"""Log-likelihoods of continuations, and whether greedy decoding would write them."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tqdm import tqdm

from lit_dlm.errors import require
from lit_dlm.evaluation.harness.decoding import decode
from lit_dlm.evaluation.harness.protocol import Model

TOKENS_TOGETHER = 2048  # in some tasks, all the examples have the same, empty context


class Pair(NamedTuple):
    context: list[int]
    continuation: list[int]


def scoring_options(model: Model, draws: int | None) -> dict[str, int]:
    """The draws and seed of a model whose likelihood is a Monte-Carlo bound, and nothing for an exact one."""
    taken = inspect.signature(model.log_likelihoods).parameters
    if "draws" not in taken:
        require(draws is None, f"{type(model).__name__}'s likelihoods are exact, so it takes no number of draws.")
        return {}
    require(draws is None or draws >= 1, f"draws must be at least 1, not {draws}.")
    return {"draws": taken["draws"].default if draws is None else draws, "seed": model.decoding_seed}


def log_likelihoods(model: Model, pairs: Sequence[Pair], options: dict[str, int]) -> list[float]:
    """The candidates of a context go together, so that it is read once."""
    groups: list[list[int]] = []
    latest: dict[tuple[int, ...], tuple[list[int], int]] = {}  # each context's open group, and its tokens
    for index, (context, continuation) in enumerate(pairs):
        group, size = latest.get(tuple(context), ([], 0))
        if not group or size + len(continuation) > TOKENS_TOGETHER:
            group, size = [], 0
            groups.append(group)
        group.append(index)
        latest[tuple(context)] = group, size + len(continuation)
    scores = [0.0] * len(pairs)
    for indices in tqdm(groups, desc="scoring", leave=False, disable=None):
        contexts, continuations = zip(*(pairs[index] for index in indices), strict=True)
        found = model.score(contexts, continuations, **options)
        for index, score in zip(indices, found.tolist(), strict=True):
            scores[index] = score
    return scores


def are_greedy(model: Model, pairs: Sequence[Pair], batch_size: int) -> list[bool]:
    """By decoding at temperature 0, since a diffusion model has no next-token argmax to compare with.

    Most continuations are out after one token, so only the others are decoded in full.
    """

    def written(contexts: Sequence[list[int]], length: int) -> dict[tuple[int, ...], list[int]]:
        distinct = list(dict.fromkeys(map(tuple, contexts)))
        sampler = replace(model.sampler, temperature=0.0, stop_strings=(), max_new_tokens=length)
        generations = decode(model, sampler, [list(context) for context in distinct], batch_size)
        shown = tqdm(generations, total=len(distinct), desc="greedy check", leave=False, disable=None)
        return {context: generation.token_ids for context, generation in zip(distinct, shown, strict=True)}

    first = written([pair.context for pair in pairs], 1) if pairs else {}
    by_length = defaultdict(list)
    for context, continuation in pairs:
        if len(continuation) > 1 and first[tuple(context)] == continuation[:1]:
            by_length[len(continuation)].append(context)
    decoded = {1: first} | {length: written(contexts, length) for length, contexts in by_length.items()}
    return [decoded.get(len(wanted), {}).get(tuple(context)) == wanted for context, wanted in pairs]
