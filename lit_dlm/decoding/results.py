"""What a generation returns."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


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
    """

    prompt_tokens: int
    reused_tokens: int
    new_tokens: int
    passes: dict[str, int]
    forwards: int
    tpf: float
    time_to_first_token: float
    decode_time: float


@dataclass(frozen=True)
class Generation:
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
