"""Training steps on one plain document: forward, backward and fused AdamW."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from benchmarks.measuring import Comparison, Contender, peak_megabytes, take_turns
from lit_dlm import BlockDLM
from lit_dlm.data.batching.batch import Batch, Documents
from lit_dlm.storage.sources import open_source

STOCK = "a transformers AR step"


def step_of(model: nn.Module, loss: Callable[[], Tensor]) -> Contender:
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-6, fused=True)

    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def block_dlm_step(name: str, length: int, *, checkpointing: bool = False) -> Contender:
    model = BlockDLM(name, block_size=32, activation_checkpointing=checkpointing)
    documents = Documents.from_lists([_tokens(length).tolist()], [[True] * length])
    return step_of(model, lambda: model(Batch(documents, range(1), seed=0))["loss"])


def against_transformers(name: str, length: int, rounds: int) -> Iterator[Comparison]:
    stock, token_ids = open_source(name).transformer({}).train(), _tokens(length)[None]
    theirs = step_of(stock, lambda: stock(token_ids, labels=token_ids, use_cache=False).loss)
    found = take_turns(rounds, {"ours": block_dlm_step(name, length), "theirs": theirs})
    yield Comparison(f"BlockDLM training step, L = {length:,}", STOCK, "ms", *found.values(), at_most=1.9)
    peaks = [_peak(block_dlm_step(name, length, checkpointing=True))], [peak_megabytes(theirs)]
    yield Comparison("Its peak memory, with activation checkpointing", STOCK, "MB", *peaks, at_most=1)


def memory_by_length(length: int) -> Iterator[Comparison]:
    long, short = ([_peak(block_dlm_step("builtin:qwen3", count))] for count in (10 * length, length))
    work = f"Peak memory of a tiny BlockDLM's step, L = {10 * length:,}"
    yield Comparison(work, f"itself at L = {length}", "MB", long, short, at_most=10)


def _peak(step: Contender) -> float:
    """Beyond the weights, and the optimiser's state that a first step makes."""
    step()
    return peak_megabytes(step)


def _tokens(length: int) -> Tensor:
    return torch.randint(10, 250, (length,), generator=torch.Generator().manual_seed(0))
