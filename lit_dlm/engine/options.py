"""What one request may ask for, beside its sampler's settings."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from lit_dlm.data.chat.tools import Tools
from lit_dlm.engine.sampler import Sampler, with_settings
from lit_dlm.errors import require

MOST_LOGPROBS = 20


@dataclass(frozen=True)
class Options:
    """They belong to a request, and are not saved with a model.

    Args:
        tools: JSON schemas, in place of the model's. With `strict: true` in one, its arguments always fit it.
        tool_choice: `auto`, `none`, `required`, or {"type": "function", "function": {"name": ...}}.
        parallel_tool_calls: Whether an answer may have more than one call.
        json_schema: The answer's content is JSON that fits this.
        chat_template_kwargs: Variables of the template, beside the model's own.
        continue_final_message: Go on with the last message, which is the assistant's.
        logprobs: Give each token's log-probability, and so many of the likeliest tokens in its place.
        presence_penalty: Taken from the logit of each token that the answer has so far.
        frequency_penalty: Likewise, once for each time that it has it.
        repetition_penalty: As in transformers, for the tokens of the prompt and the answer.
        logit_bias: Added to the logits of these tokens.
        ignore_eos: Go on to `max_new_tokens`, as a benchmark wants.
    """

    tools: Tools | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    json_schema: Mapping[str, Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool = False
    logprobs: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        require(
            self.logprobs is None or (type(self.logprobs) is int and 0 <= self.logprobs <= MOST_LOGPROBS),
            f"logprobs is a number of tokens from 0 to {MOST_LOGPROBS}, not {self.logprobs}.",
        )
        for name in ("presence_penalty", "frequency_penalty"):
            require(abs(getattr(self, name)) <= 100, f"{name} must be from -100 to 100, not {getattr(self, name)}.")
        require(0.01 <= self.repetition_penalty <= 100, "repetition_penalty must be from 0.01 to 100.")
        require(all(bias < 1e30 for bias in (self.logit_bias or {}).values()), "logit_bias must be below infinity.")
        require(
            self.tool_choice in ("auto", "none", "required") or self.forced_name,
            'tool_choice must be auto, none, required, or {"type": "function", "function": {"name": ...}}.',
        )

    @property
    def forced_name(self) -> str | None:
        match self.tool_choice:
            case {"function": {"name": str(name)}}:
                return name
        return None

    @property
    def on_logits(self) -> list[str]:
        """The names of those that are set, and read or change the next token's logits."""
        is_set = {
            "logprobs": self.logprobs is not None,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repetition_penalty": self.repetition_penalty != 1,
            "logit_bias": self.logit_bias,
        }
        return [name for name, value in is_set.items() if value]


def split_settings(sampler: Sampler, settings: Mapping[str, Any]) -> tuple[Sampler, dict[str, Any]]:
    """The sampler with its settings changed, and those that are `Options`. A sampler's own name comes first."""
    names = {one.name for one in fields(Options)} - {one.name for one in fields(sampler)}
    own = {name: value for name, value in settings.items() if name not in names}
    return with_settings(sampler, own) if own else sampler, {name: settings[name] for name in names & settings.keys()}
