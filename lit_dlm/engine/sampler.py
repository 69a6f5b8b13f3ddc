"""The settings that every way of decoding has, and the choice of a token from logits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from lit_dlm.errors import require


@dataclass(frozen=True)
class Sampler:
    """How to decode.

    Args:
        max_new_tokens: The most tokens in an answer, its EOS included.
        temperature: 0 takes the most likely token.
        top_k: Sample among this many most likely tokens. 0 keeps all.
        top_p: Sample among the fewest most likely tokens whose probabilities reach this sum.
        stop_strings: An answer ends where one of these first appears. Its text leaves the string out.
        seed: With a seed, a prompt gets the same sample in any batch, up to rounding. Without, one is drawn.
        cuda_graphs: On CUDA, record each shape of pass once and replay it.
        compile: Run the passes through `torch.compile`. This is for families without a fused decoder.
        int8: Round the weights to 8 bits. That speeds up passes of a few tokens, and changes the output.
    """

    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    stop_strings: tuple[str, ...] | str = ()
    seed: int | None = None
    cuda_graphs: bool = True
    compile: bool = False
    int8: bool = False

    def __post_init__(self) -> None:
        require(self.max_new_tokens >= 1, f"max_new_tokens must be at least 1, not {self.max_new_tokens}.")
        require(self.temperature >= 0, f"temperature must be 0 or more, not {self.temperature}.")
        require(self.top_k >= 0, f"top_k must be 0 (off) or more, not {self.top_k}.")
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p}.")
        require(not (self.compile and self.int8), "compile and int8 do not go together: choose one.")
        stops = (self.stop_strings,) if isinstance(self.stop_strings, str) else tuple(self.stop_strings)
        require(all(stops), "stop_strings must not hold an empty string.")
        object.__setattr__(self, "stop_strings", stops)

    @property
    def is_greedy(self) -> bool:
        """Whether it takes the most likely token."""
        return self.temperature == 0

    def plain(self) -> "Sampler":
        """Only the settings that all samplers have, which decode one token at a time."""
        return Sampler(**{field.name: getattr(self, field.name) for field in fields(Sampler)})

    def trade_off(self) -> dict[str, list[Any]]:
        """The setting that trades accuracy for tokens per forward, if there is one, and values that span it."""
        return {}

    def probabilities(self, logits: Tensor) -> Tensor:
        """[n, V] → what is sampled from: the softmax after temperature, top-k and top-p, in this order."""
        logits = (logits - logits.amax(-1, keepdim=True)) / max(self.temperature, 1e-30)
        if 0 < self.top_k < logits.shape[-1]:
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -torch.inf)
        if self.top_p < 1:
            ranked, order = logits.softmax(-1).sort(descending=True)
            beyond = ranked.cumsum(-1) - ranked >= max(self.top_p, 1e-30)
            logits = logits.masked_fill(beyond.scatter(-1, order, beyond), -torch.inf)
        return logits.softmax(-1)

    def uniform(self, generators: Sequence[torch.Generator], count: int) -> Tensor:
        """[rows, count] numbers to choose tokens with. Each row has its own generator, whatever the others are."""
        if self.temperature == 0:
            return torch.zeros(len(generators), count)
        return torch.stack([torch.rand(count, generator=generator) for generator in generators])

    def choose(self, logits: Tensor, uniform: Tensor) -> Tensor:
        """[n, V] and [n] → [n] tokens."""
        return logits.argmax(-1) if self.temperature == 0 else draw_tokens(self.probabilities(logits), uniform)


def with_settings(sampler: Sampler, settings: Mapping[str, Any]) -> Sampler:
    known = [field.name for field in fields(sampler)]
    for name in settings:
        require(name in known, f"{type(sampler).__name__} has no setting {name!r}. It has: {', '.join(known)}.")
    return replace(sampler, **settings)


def seed_of(sampler: Sampler) -> int:
    return int(torch.randint(2**62, ())) if sampler.seed is None else sampler.seed


def draw_tokens(weights: Tensor, uniform: Tensor) -> Tensor:
    """Weights [n, V] and uniform numbers [n] → [n] tokens, each drawn in proportion to its row's weights."""
    # A parallel sum in fp32 is not exactly flat over weights of 0.
    cumulative = weights.cumsum(-1, dtype=torch.float32 if weights.is_mps else torch.float64)
    # 1 − u is in (0, 1], so the first sum to reach it is never that of an impossible token.
    found = torch.searchsorted(cumulative, (1 - uniform[:, None]) * cumulative[:, -1:])[:, 0]
    return found.clamp(max=weights.shape[-1] - 1)  # with NaN it is past the end, which would stop the whole device
