"""The grammar of an answer that has to be JSON or a tool call, for llguidance."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer

from lit_dlm.data.chat.codec import Codec
from lit_dlm.data.chat.replies import CallFormat
from lit_dlm.errors import UserError, require

# Free whitespace would let a weak model write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_vocabularies: WeakKeyDictionary[Codec, LLTokenizer] = WeakKeyDictionary()


def vocabulary_of(codec: Codec, size: int) -> LLTokenizer:
    """Each token's bytes. It takes about a second to make, and so is kept."""
    if codec not in _vocabularies:
        try:
            size = max(size, len(codec.tokenizer))
            _vocabularies[codec] = from_tokenizer(codec.tokenizer, size, list(codec.stop_token_ids))
        except ValueError as error:
            raise UserError(f"llguidance cannot read this tokenizer: {error}") from error
    return _vocabularies[codec]


class Grammar:
    """Collects the alternatives for an answer, as rules in Lark's syntax."""

    def __init__(self, vocabulary: LLTokenizer, think_tags: tuple[str, str]) -> None:
        self._tags = think_tags
        self._vocabulary, self._alternatives, self._thought = vocabulary, list[str](), ""
        self._rules = [r"TEXT: /(.|\n)*/", r"SPACE: /[ \n]{1,2}/"]

    def allow_thought(self, *, is_open: bool) -> None:
        rest = f"{self._text_through(self._tags[1])} SPACE?"
        self._thought = rest if is_open else f"({self._marker(self._tags[0])} {rest})?"

    def allow_json(self, schema: Mapping[str, Any]) -> None:
        self._alternatives.append(self._json(schema))

    def allow_calls(
        self, form: CallFormat, functions: Sequence[Mapping[str, Any]], *, several: bool, among_text: bool
    ) -> None:
        """With `among_text`, text may come before the calls or in their place."""
        call = self._rule(" | ".join(self._call(form, function) for function in functions))
        if form.body == "list":
            call, several = f'SPACE? "[" {call} ' + f'(", " {call})* ' * several + '"]"', False
        elif form.closing:
            call = f"SPACE? {call} SPACE? {self._marker(form.closing)}"
        opening = self._marker(form.opening)
        first = self._text_through(form.opening) if among_text and opening else opening
        self._alternatives.append(f"{first} {call}" + f" (SPACE? {opening} {call})*" * (several and bool(opening)))
        if among_text:
            # Text must not be what a reader would take for a call.
            self._alternatives.append(self._text_without(form.opening or self._tags[1], bare=not opening))

    def matcher(self, name: str) -> LLMatcher:
        """`name` is that of the setting which an error is about."""
        start = f"start: {self._thought} ({' | '.join(self._alternatives)})"
        matcher = _compiled(self._vocabulary, "\n".join([start, *self._rules])).deep_copy()
        matcher.compute_logit_bias()  # which finds a schema that nothing fits
        problems = [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings()
        require(not problems, f"{name} cannot be enforced: {' '.join(problems).strip().partition(chr(10))[0][:300]}")
        return matcher

    def _call(self, form: CallFormat, function: Mapping[str, Any]) -> str:
        name, schema = function["name"], function.get("parameters")
        require(isinstance(schema, Mapping | None), f"tools: the `parameters` of {name} must be a JSON schema.")
        schema = {**(schema or _NO_ARGUMENTS), "type": "object"}
        # Only `strict` promises arguments that fit, so only then is a keyword that llguidance lacks an error.
        arguments = self._json(
            schema if function.get("strict") or _compiles(json.dumps(schema)) else {"type": "object"}
        )
        if form.body == "named":
            return f"{_literal(name)} {self._marker('[ARGS]')} {arguments}"
        return _literal(f'{{"name": {_literal(name)}, "{form.arguments_key}": ') + f' {arguments} "}}"'

    def _json(self, schema: Mapping[str, Any]) -> str:
        return self._rule(f"%json {json.dumps({**schema, 'x-guidance': _LAYOUT})}")

    def _text_through(self, marker: str) -> str:
        written = self._marker(marker)
        if written.startswith('"'):
            return self._rule(f"TEXT {written}", "[lazy]")
        return f"{self._text_without(marker)} {written}"

    def _text_without(self, marker: str, *, bare: bool = False) -> str:
        """Ordinary tokens can spell a marker too. With `bare`, it does not begin as JSON does either."""
        name, start = f"TEXT{len(self._rules)}", r"/\s*[^{\s](.|\n)*/" if bare else "TEXT"
        self._rules.append(f"{name}: {start} & ~(TEXT {_literal(marker)} TEXT)")
        return name

    def _marker(self, text: str) -> str:
        token_ids = self._vocabulary.tokenize_str(text, parse_special=True)
        is_special = len(token_ids) == 1 and self._vocabulary.is_special_token(token_ids[0])
        return f"<[{token_ids[0]}]>" if is_special else text and _literal(text)

    def _rule(self, body: str, attributes: str = "") -> str:
        self._rules.append(f"{(name := f'rule{len(self._rules)}')}{attributes}: {body}")
        return name


@lru_cache(16)
def _compiled(vocabulary: LLTokenizer, lark: str) -> LLMatcher:
    """An agent sends the same tools with every request."""
    return LLMatcher(vocabulary, LLMatcher.grammar_from_lark(lark), log_level=0)


@lru_cache(1024)
def _compiles(schema: str) -> bool:
    return not any(LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(f"start: %json {schema}")))


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
