"""One prompt on its way through the engine, and the rules by which it ends."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_dlm.data.chat.codec import Codec
from lit_dlm.engine.results import FinishReason, Generation, Speculation, Stats
from lit_dlm.engine.sampler import Sampler
from lit_dlm.engine.steering import Steering
from lit_dlm.errors import UserError
from lit_dlm.seeds import derive_seed

#: In place of a token that was chosen from logits that are not finite. It ends its row with an error.
NOT_FINITE = -3
NOT_FINITE_LOGITS = "The model's logits are not finite: its weights have diverged, or overflow in this precision."


def unless_not_finite(tokens: Tensor, logits: Tensor) -> Tensor:
    """Tokens [...] that were chosen from logits [..., V]. This does not wait for the device."""
    return tokens.where(logits.amax(-1).isfinite(), NOT_FINITE)


class Request(NamedTuple):
    token_ids: list[int]
    seed: int
    watcher: "Callable[[Row, Sequence[int | None]], None] | None" = None  # see `Row.show`
    steering: Steering | None = None
    codec: Codec | None = None  # in place of the engine's


def make_requests(prompts: Sequence[list[int]], seed: int) -> list[Request]:
    """A prompt's seed depends on its tokens and not on its place, except that repeats get seeds of their own."""
    repeats: Counter[int] = Counter()
    requests = []
    for prompt in prompts:
        content = derive_seed(*prompt)
        requests.append(Request(prompt, derive_seed(seed, content, repeats[content])))
        repeats[content] += 1
    return requests


def end_of_text(text: str, stop_strings: Sequence[str]) -> int:
    return min((text.index(stop) for stop in stop_strings if stop in text), default=len(text))


def answer_text(codec: Codec, token_ids: Sequence[int], stop_strings: Sequence[str]) -> str:
    text = codec.decode(token_ids[:-1] if token_ids[-1] in codec.stop_token_ids else token_ids)
    return text[: end_of_text(text, stop_strings)]


class Row:
    """A request while it is being decoded: its tokens so far, its slot in the cache, and its counts."""

    def __init__(self, request: Request, *, slot: int, reused: int, limit: int, sampler: Sampler, codec: Codec) -> None:
        self.slot, self.sampler = slot, sampler
        self.tokens = list(request.token_ids)  # the prompt, then what is final of the answer
        self.prompt_length = len(self.tokens)
        self.limit = limit  # the most tokens there may be, the prompt's included
        self.cached = reused  # how many of `tokens` have their keys in the cache; to roll back, lower it
        self.state: Any = None  # the stepper's own
        self.watcher, self.steering = request.watcher, request.steering
        self.drafted = range(0)  # the places in `tokens` of the drafts that the last step accepted
        self.generator = torch.Generator().manual_seed(request.seed)
        self.passes: Counter[str] = Counter()
        self.forwards = 0
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None  # ends this row, and no other
        self._reused, self._stop_strings, self._codec = reused, sampler.stop_strings, request.codec or codec
        # A token is at least a byte. The extra ones absorb what a tokenizer does at the start of a text.
        self._tail = max((len(stop.encode(errors="replace")) + 4 for stop in self._stop_strings), default=0)
        self._speculation: dict[str, Speculation] = {}
        self._started = time.perf_counter()
        self._first_token_at = self._last_token_at = self._started

    def reuse(self, count: int) -> None:
        """Start with this many of the prompt's tokens in the cache."""
        self.cached = self._reused = count

    def count_pass(self, kind: str, *, forward: bool = True) -> None:
        """Record a pass. `forward` says whether tokens per forward is divided by it."""
        self.passes[kind] += 1
        self.forwards += forward

    def extend(self, token_ids: Sequence[int], *, drafts: slice = slice(0)) -> None:
        """Append final tokens, up to the first that ends the row. `drafts` says which of them were drafted."""
        if not token_ids:
            return
        self.drafted = range(len(self.tokens), len(self.tokens) + len(token_ids))[drafts]
        self._last_token_at = time.perf_counter()
        if len(self.tokens) == self.prompt_length:
            self._first_token_at = self._last_token_at
        for token in token_ids:
            if token == NOT_FINITE:
                self.error = UserError(NOT_FINITE_LOGITS)
                return
            self.tokens.append(token)
            if token in self._codec.stop_token_ids or self._ends_with_stop_string():
                self.finish_reason = "stop"
            elif len(self.tokens) == self.limit:
                self.finish_reason = "length"
            if self.finish_reason:
                return

    def commit_round(
        self,
        source: str,
        drafted: int,
        token_ids: Sequence[int],
        *,
        draft_time: float,
        verify_time: float,
        given: int = 0,
    ) -> None:
        """`extend` by `given` unchecked tokens, the accepted drafts and the model's own, and count the round."""
        before, record = len(self.tokens), self._speculation.setdefault(source, Speculation())
        self.extend(token_ids, drafts=slice(given, -1))
        record.rounds += 1
        record.tokens += len(self.tokens) - before
        record.draft_time += draft_time
        record.verify_time += verify_time
        for counts, count in ((record.proposed, drafted), (record.accepted, len(token_ids) - given - 1)):
            counts += [0] * (drafted - len(counts))
            counts[:count] = [seen + 1 for seen in counts[:count]]

    def show(self, ahead: Sequence[int | None]) -> None:
        """Let the watcher see the row, and what may come next. Its time is taken out of the row's."""
        assert self.watcher is not None
        started = time.perf_counter()
        self.watcher(self, ahead)
        self.leave_out(time.perf_counter() - started)

    def leave_out(self, seconds: float) -> None:
        """Take this time, which has just passed, out of the row's."""
        self._started += seconds
        self._first_token_at += seconds
        self._last_token_at += seconds

    def text(self) -> str:
        return answer_text(self._codec, self.tokens[self.prompt_length :], self._stop_strings)

    def result(self) -> Generation:
        assert self.finish_reason is not None
        token_ids = self.tokens[self.prompt_length :]
        stats = Stats(
            prompt_tokens=self.prompt_length,
            reused_tokens=self._reused,
            new_tokens=len(token_ids),
            passes=dict(self.passes),
            forwards=self.forwards,
            tpf=len(token_ids) / self.forwards,
            time_to_first_token=self._first_token_at - self._started,
            decode_time=self._last_token_at - self._first_token_at,
            speculation=self._speculation,
        )
        return Generation(self.text(), token_ids, self.finish_reason, stats)

    def _ends_with_stop_string(self) -> bool:
        if not self._stop_strings:
            return False
        tail = self._codec.decode(
            self.tokens[max(self.prompt_length, len(self.tokens) - self._tail) :], special_tokens=True
        )
        return any(stop in tail for stop in self._stop_strings)
