"""A prompt with its options, made into what the engine runs."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from lit_dlm.data.chat.codec import Codec, Prompt
from lit_dlm.data.chat.replies import MARKERS, ReplyReader, SchemaReader
from lit_dlm.data.chat.tools import function_of, standard_tools
from lit_dlm.engine.asking.reading import Reading
from lit_dlm.engine.options import Options
from lit_dlm.engine.row import Request
from lit_dlm.engine.sampler import Sampler
from lit_dlm.engine.steering import Steering
from lit_dlm.engine.stepping.stepper import Stepper
from lit_dlm.errors import require

if TYPE_CHECKING:
    from llguidance import LLMatcher

_PROMPT_END = 16  # tokens, which hold any tag that the template has left open


class Asked:
    """Everything that can be refused is refused here, before the request meets any other."""

    def __init__(self, codec: Codec, stepper: Stepper, prompt: Prompt, options: Options) -> None:
        self.options, self._own_codec, self._backbone = options, codec, stepper.backbone
        self._is_chat = codec.has_template and (isinstance(prompt, str) or _is_messages(prompt))
        given = standard_tools(options.tools)
        tools = [] if options.tool_choice == "none" else (codec.tools or []) if given is None else given
        if self._is_chat:
            codec = codec.with_template_kwargs(options.chat_template_kwargs)
        else:
            for name in ("tools", "chat_template_kwargs", "continue_final_message"):
                require(not getattr(options, name), f"{name} needs messages, and a model with a chat template.")
            tools = []
        self._codec = codec.without_stops() if options.ignore_eos else codec
        self.token_ids = codec.encode_prompt(prompt, tools, continuing=options.continue_final_message)
        self._functions = [function_of(tool) for tool in tools]
        self._thinking = self._find_thinking(prompt) if self._is_chat else None
        has_parser = not given or not tools or codec.call_format or _has_schema(codec)
        require(has_parser, "tools: this model's template writes calls in a form that cannot be read back.")
        self._backbone.check_token_ids(list(options.logit_bias or ()) or [0], "logit_bias")
        constraint = self._constraint()
        for name in [*options.on_logits, *filter(None, [constraint])]:
            require(
                stepper.is_left_to_right,
                f"{name} needs tokens to be chosen from left to right, and {type(stepper.sampler).__name__} does not.",
            )
        require(not (constraint and options.ignore_eos), f"ignore_eos does not go with {constraint}.")
        self._matcher = self._compile(constraint) if constraint else None

    def request(self, seed: int) -> Request:
        is_steered = self.options.on_logits or self._matcher
        matcher = self._matcher and self._matcher.deep_copy()
        steering = Steering(self.options, self.token_ids, matcher, self._codec.stop_token_ids) if is_steered else None
        return Request(self.token_ids, seed, steering=steering, codec=self._codec)

    def reading(self, sampler: Sampler) -> Reading:
        codec, stops = self._codec, sampler.stop_strings
        follows = self.token_ids[-1] if self.options.continue_final_message or not self._is_chat else None
        if self._thinking is None:
            return Reading(codec, stops, None, follows)
        form = codec.call_format if self._functions else None
        if self._functions and form is None and _has_schema(codec):
            prompt = codec.decode(self.token_ids, special_tokens=True)
            reader = SchemaReader(
                codec.tokenizer, prompt, lambda text: codec.decode(codec.encode_text(text, special_tokens=False))
            )
            return Reading(codec.showing(None), stops, reader, follows)
        names = [function.get("name") for function in self._functions if isinstance(function, Mapping)]
        replies = ReplyReader(codec.think_tags, form, names, in_thought=self._thinking.is_open)  # type: ignore[arg-type]
        return Reading(codec.showing(MARKERS), stops, replies, follows)

    def _find_thinking(self, prompt: Any) -> "_Thinking":
        opening, closing = self._codec.think_tags
        end = self._codec.decode(self.token_ids[-_PROMPT_END:], special_tokens=True).rstrip()
        if self.options.continue_final_message:
            said = str(prompt[-1].get("content"))
            return _Thinking(said.lstrip().startswith(opening) and closing not in said, may_open=False)
        return _Thinking(end.endswith(opening), may_open=self._codec.thinks and not end.endswith(closing))

    def _constraint(self) -> str | None:
        """The setting that calls for a grammar, if any does."""
        options, functions = self.options, self._functions
        if options.tool_choice not in ("auto", "none"):
            require(functions, "tool_choice forces a call, and there are no tools.")
            return "tool_choice"
        if options.json_schema is not None:
            return "The JSON schema (response_format)"
        if options.tools and any(isinstance(one, Mapping) and one.get("strict") for one in functions):
            return "tools: `strict`"
        return "parallel_tool_calls: false" if functions and not options.parallel_tool_calls else None

    def _compile(self, name: str) -> "LLMatcher":
        from lit_dlm.engine.asking.grammar import Grammar, vocabulary_of  # Most programs never need llguidance.

        options, codec, functions = self.options, self._codec, self._functions
        require(not options.continue_final_message, f"continue_final_message does not go with {name}.")
        grammar = Grammar(vocabulary_of(self._own_codec, self._backbone.vocab_size), codec.think_tags)
        if self._thinking and any(self._thinking):
            grammar.allow_thought(is_open=self._thinking.is_open)
        is_forced = options.tool_choice not in ("auto", "none")
        if options.json_schema is not None and not is_forced:
            require(isinstance(options.json_schema, Mapping), "json_schema must be a mapping.")
            grammar.allow_json(options.json_schema)
        if functions:
            require(all(isinstance(one, Mapping) and one.get("name") for one in functions), "tools: each needs a name.")
            require(codec.call_format, f"{name} cannot be enforced in the form in which this model writes calls.")
            assert codec.call_format is not None
            allowed = [one for one in functions if options.forced_name in (None, one["name"])]
            require(allowed, f"tool_choice names {options.forced_name}, which is not among the tools.")
            several = options.parallel_tool_calls and not options.forced_name
            among_text = not is_forced and options.json_schema is None
            grammar.allow_calls(codec.call_format, allowed, several=several, among_text=among_text)
        return grammar.matcher(name)


class _Thinking(NamedTuple):
    is_open: bool  # the prompt ends inside a thought
    may_open: bool


def _is_messages(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _has_schema(codec: Codec) -> bool:
    return bool(getattr(codec.tokenizer, "response_template", None))
