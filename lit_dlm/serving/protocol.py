"""The bodies of requests. A field that is not named here is refused."""

import json
from dataclasses import fields
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema, create_model, model_validator

from lit_dlm.data.chat.messages import ROLES
from lit_dlm.data.rows import MAX_DEPTH, checked_size
from lit_dlm.engine.options import MOST_LOGPROBS
from lit_dlm.engine.sampler import Sampler
from lit_dlm.errors import UserError, require

MAX_N, MAX_PROMPTS, MAX_TOOLS, MAX_STOPS, MAX_STOP_CHARACTERS, MAX_METHOD_SETTING = 16, 256, 512, 16, 256, 256

Count = Annotated[int, Field(ge=1, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
TokenIds = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1, fail_fast=True)]
# The reader of training data checks it.
_MESSAGE_KEYS = {"role": {"enum": list(ROLES)}, "content": {"type": ["string", "array", "null"]}}
Message = Annotated[
    dict[str, Any], WithJsonSchema({"type": "object", "properties": _MESSAGE_KEYS, "required": ["role"]})
]
Many = Field(min_length=1, max_length=MAX_PROMPTS, fail_fast=True)
Texts = str | TokenIds | Annotated[list[str], Many] | Annotated[list[TokenIds], Many]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class Body(Strict):
    model: str | None = None
    # These describe a request to its provider, and change no answer.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    service_tier: Literal["auto", "default"] = "auto"
    metadata: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_sound(cls, data: Any) -> Any:
        try:
            checked_size(data)
        except UserError:
            raise ValueError(f"The body is nested more than {MAX_DEPTH} levels deep.") from None
        try:
            json.dumps(data, ensure_ascii=False, allow_nan=False).encode()
        except (TypeError, ValueError):
            raise ValueError("The body must be JSON, with finite numbers and whole Unicode characters.") from None
        return data


class StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class Decoding(Body):
    """What is left out is as in the model's sampler."""

    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Count | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=0)] = 0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=1024
    )
    ignore_eos: bool | None = None

    def method_settings(self) -> dict[str, Any]:
        return self.model_dump(
            include=self.model_fields_set - {*ChatRequest.model_fields, *CompletionRequest.model_fields}
        )

    def settings(self, default_length: int) -> dict[str, Any]:
        """As the engine takes them."""
        same = ("temperature", "seed", "presence_penalty", "frequency_penalty", "repetition_penalty")
        found = {name: getattr(self, name) for name in (*same, "ignore_eos")} | {
            **self.method_settings(),
            "top_p": None if self.top_p is None else max(self.top_p, 1e-9),
            "max_new_tokens": self.max_tokens or default_length,
            "stop_strings": self.stop,
            "top_k": self.top_k and max(self.top_k, 0),  # vLLM's clients turn it off with -1
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
        }
        return {name: value for name, value in found.items() if value is not None}


class Function(Strict):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class JsonSchema(Strict):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None  # It always is.


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def as_schema(self) -> dict[str, Any] | None:
        is_whole = (self.type == "json_schema") == (self.json_schema is not None)
        require(is_whole, "response_format has a `json_schema` if, and only if, that is its type.")
        return self.json_schema.schema_ if self.json_schema else None if self.type == "text" else {"type": "object"}


class ChatRequest(Decoding):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Count | None = None
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MOST_LOGPROBS)] = 0
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    store: Literal[False] = False
    modalities: list[Literal["text"]] = ["text"]

    def settings(self, default_length: int) -> dict[str, Any]:
        lengths = {self.max_tokens, self.max_completion_tokens} - {None}
        require(len(lengths) <= 1, "max_tokens and max_completion_tokens differ: give one of them.")
        require(self.logprobs or not self.top_logprobs, "top_logprobs needs `logprobs: true`.")
        continues = self.continue_final_message or bool(self.messages[-1].get("prefix"))  # as Mistral's API has it
        require(
            self.add_generation_prompt != continues,
            "add_generation_prompt is false if, and only if, continue_final_message is true.",
        )
        given = self.model_dump(exclude_none=True, include={"tools", "tool_choice", "parallel_tool_calls"})
        return super().settings(self.max_completion_tokens or default_length) | {
            **given,
            "json_schema": self.response_format.as_schema(),
            "logprobs": self.top_logprobs if self.logprobs else None,
            "chat_template_kwargs": self.chat_template_kwargs,
            "continue_final_message": continues,
        }


class CompletionRequest(Decoding):
    prompt: Texts
    logprobs: Annotated[int, Field(ge=0, le=MOST_LOGPROBS)] | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    def settings(self, default_length: int) -> dict[str, Any]:
        return super().settings(default_length) | {"logprobs": self.logprobs}


class EmbeddingRequest(Body):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


def with_method_settings(request: type[Decoding], sampler: Sampler) -> Any:
    """The request with the sampler's own settings, except those that could name a class or a path."""
    taken = {*(one.name for one in fields(Sampler)), *ChatRequest.model_fields, *CompletionRequest.model_fields}
    hints, added = get_type_hints(type(sampler)), dict[str, Any]()
    for name in (one.name for one in fields(sampler) if one.name not in taken):
        kinds = (hints[name],) if get_origin(hints[name]) is Literal else get_args(hints[name]) or (hints[name],)
        allowed: Any = None
        for kind in kinds:
            if kind in (int, float):
                allowed |= Annotated[kind, Field(ge=-MAX_METHOD_SETTING, le=MAX_METHOD_SETTING)]
            elif kind is bool or get_origin(kind) is Literal:
                allowed |= kind
        added |= {name: (allowed, None)} if allowed else {}
    return create_model(request.__name__, __base__=request, **added)


def as_list(texts: Any) -> list[Any]:
    return [texts] if isinstance(texts, str) or isinstance(texts[0], int) else texts
