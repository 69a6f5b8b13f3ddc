"""What a generation returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from lit_dlm.data.chat.replies import Part

FinishReason = Literal["stop", "length"]


class Prediction:
    """What `Trainer.predict` collects."""

    def to(self, *_: object, **__: object) -> Self:
        """Itself. Lightning moves predictions to the CPU, and could not rebuild a frozen dataclass."""
        return self


@dataclass
class Speculation:
    """The rounds of one answer whose drafts came from one source. τ is `tokens / rounds`.

    Attributes:
        rounds: Verifications.
        tokens: What they added to the answer.
        proposed: By position in the draft, how often there was a token.
        accepted: By position, how often it stood.
        draft_time: Seconds, for the whole batch.
        verify_time: Likewise.
    """

    rounds: int = 0
    tokens: int = 0
    proposed: list[int] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)
    draft_time: float = 0.0
    verify_time: float = 0.0


@dataclass(frozen=True)
class Stats:
    """What one answer cost.

    Attributes:
        prompt_tokens: The prompt's length.
        reused_tokens: How many of those were in the cache already.
        new_tokens: The answer's length through its first EOS.
        passes: The forward passes that this row took part in, by kind.
        forwards: All its backbone passes after the prefill, and one for a prefill that yields a token.
        tpf: Tokens per forward, `new_tokens / forwards`. Autoregressive decoding gives exactly 1.
        time_to_first_token: Seconds from entering the batch to the first final token.
        decode_time: Seconds from there to the last token.
        speculation: By the source of the drafts, for a model that drafts.
    """

    prompt_tokens: int
    reused_tokens: int
    new_tokens: int
    passes: dict[str, int]
    forwards: int
    tpf: float
    time_to_first_token: float
    decode_time: float
    speculation: dict[str, Speculation]


@dataclass(frozen=True)
class Generation(Prediction):
    """One answer.

    Attributes:
        text: Without special tokens or the stop string.
        token_ids: The new tokens, through the EOS or the token that completed a stop string.
        finish_reason: "length" at `max_new_tokens` or at the end of the model's context, otherwise "stop".
        stats: Counts and times.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    stats: Stats


class Logprob(NamedTuple):
    """Of the model's own distribution, before temperature, penalties or a grammar."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens in its place, in falling order


@dataclass(frozen=True)
class Reply(Generation):
    """An answer of `generate`, a session or an engine.

    Attributes:
        message: The assistant's message, to append to a conversation: its `content`, and any `reasoning_content`
            and `tool_calls` that the text holds.
        logprobs: One for each of `token_ids`, if they were asked for.
    """

    message: dict[str, Any] = field(default_factory=dict, compare=False)  # A call's id is random.
    logprobs: list[Logprob] | None = None


@dataclass(frozen=True)
class Progress:
    """What a step of an engine did for one request.

    Attributes:
        request_id: As `add` returned it.
        token_ids: The tokens that have become final since the last report.
        result: The whole answer, in the last report of a request that has finished.
        error: In the last report of a request that has failed.
        parts: What has become final of the message, for a request that was added with `stream=True`.
        logprobs: One for each of `token_ids`, if they were asked for.
    """

    request_id: int
    token_ids: list[int]
    result: Reply | None = None
    error: Exception | None = None
    parts: Sequence[Part] = ()
    logprobs: Sequence[Logprob] = ()
