"""Text to tokens and back. The model owns one `Codec`, so that training sees what decoding will see."""

import copy
import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import date
from functools import cached_property
from itertools import chain, islice
from numbers import Integral
from typing import Any, NamedTuple

from lit_dlm.data.chat.messages import is_answer, standard_messages
from lit_dlm.data.chat.replies import THINK_TAGS, CallFormat
from lit_dlm.data.chat.template import ChatTemplate
from lit_dlm.data.chat.tools import Tools, standard_tools
from lit_dlm.data.rows import MAX_CHARACTERS_PER_TOKEN, batched, checked_size
from lit_dlm.errors import UserError, require

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

#: What a method adds to a tokenizer that has no mask token.
MASK_TOKEN = "<|mask|>"

_CHARACTERS_AT_ONCE = 1 << 20
# What ends a text in pretraining. An instruct model's tokenizer often names its end of turn as EOS instead.
_ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "<eos>")


class Turn(NamedTuple):
    """One answer to learn, and all the text before it."""

    prompt: str
    answer: str


class Document(NamedTuple):
    token_ids: list[int]
    supervised: list[bool]


class Codec:
    """A tokenizer with its chat template, the template's settings and the tokens that end an answer.

    Args:
        tokenizer: A transformers tokenizer.
        stop_token_ids: The model's own. The tokenizer's EOS and the template's end of turn are added.
        chat_template_kwargs: Variables for the template, such as `enable_thinking`.
        tools: JSON schemas of the tools, for conversations that do not list their own.
        context_length: The model's, in tokens. A prompt far beyond it is refused before it is tokenised.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        stop_token_ids: Sequence[int],
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools | None = None,
        context_length: int | None = None,
    ) -> None:
        self.tokenizer, self.context_length = tokenizer, context_length
        self.chat_template_kwargs = dict(chat_template_kwargs or {})
        self.tools = standard_tools(tools)
        self.check_characters(checked_size([self.tools, self.chat_template_kwargs]) if tools else 0, "model.tools")
        self._template = ChatTemplate(tokenizer, self.chat_template_kwargs) if tokenizer.chat_template else None
        require(
            self._template or not (self.chat_template_kwargs or self.tools),
            "chat_template_kwargs and tools need a chat template, and this tokenizer has none; unset them",
        )
        end_of_turn = self._template.end_of_turn_id if self._template else None
        stops = [*stop_token_ids, tokenizer.eos_token_id, end_of_turn]
        self.stop_token_ids: tuple[int, ...] = tuple(dict.fromkeys(i for i in stops if i is not None))
        self._ends_texts_with_eos = False
        self.has_template = self._template is not None
        #: What a thought stands between, and whether the template knows of thoughts.
        self.think_tags = self._template.think_tags if self._template else THINK_TAGS
        self.thinks = self._template is not None and self._template.thinks
        self.special_tokens = {i: one.content for i, one in tokenizer.added_tokens_decoder.items() if one.special}
        self._hidden: Collection[int] | None = None  # the special tokens that `decode` leaves out, if not all
        self._first_template = self._template  # its copies would each have to find the form of its calls

    @property
    def eos_token_id(self) -> int:
        """What ends an answer that no template ends."""
        require(self.stop_token_ids, "the tokenizer has no EOS token to end a text with; give it one")
        eos = self.tokenizer.eos_token_id
        return self.stop_token_ids[0] if eos is None else eos

    @property
    def end_of_text_id(self) -> int:
        """What ends a document of plain text. It is always one at which decoding stops."""
        is_end_of_turn = self._template is not None and self._template.end_of_turn_id == self.eos_token_id
        for token in self.stop_token_ids if is_end_of_turn and not self._ends_texts_with_eos else ():
            if self.tokenizer.convert_ids_to_tokens(token) in _ENDS_OF_TEXT:
                return token
        return self.eos_token_id

    @property
    def prints_date(self) -> bool:
        return self._template is not None and self._template.prints_date

    def on(self, day: date) -> "Codec":
        """A copy whose template takes this day for today."""
        dated = copy.copy(self)
        dated._template = self._template and self._template.on(day)
        return dated

    @property
    def call_format(self) -> CallFormat | None:
        return self._first_template.call_format if self._first_template else None

    def with_template_kwargs(self, kwargs: Mapping[str, Any] | None) -> "Codec":
        changed = copy.copy(self)
        changed._template = self._require_template().with_variables(kwargs) if kwargs else self._template
        return changed

    def showing(self, markers: Collection[str] | None) -> "Codec":
        """A copy whose `decode` keeps these special tokens, or all."""
        shown = copy.copy(self)
        shown._hidden = {i for i, text in self.special_tokens.items() if markers is not None and text not in markers}
        return shown

    def without_stops(self) -> "Codec":
        endless = copy.copy(self)
        endless.stop_token_ids = ()
        return endless

    def ending_texts_with_eos(self) -> "Codec":
        """A copy that ends plain text as the first release did."""
        released = copy.copy(self)
        released._ends_texts_with_eos = True
        return released

    def check_characters(self, count: int, name: str = "the prompt") -> None:
        """A tokenizer needs about 200 bytes for each, and aborts the process if it cannot have them."""
        if self.context_length is not None and count > MAX_CHARACTERS_PER_TOKEN * self.context_length:
            raise UserError(
                f"{name} has {count:,} characters, far more than the model's context of {self.context_length:,} "
                "tokens holds; shorten it"
            )

    @property
    def fingerprint(self) -> str:
        """Changes with anything that can change an encoding."""
        tokenizer = self.tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
        template = [
            tokenizer.chat_template,
            {name: token for name, token in tokenizer.special_tokens_map.items() if token != MASK_TOKEN},
            self.chat_template_kwargs,
            self.tools,
        ]
        parts = [rules, getattr(tokenizer, "split_special_tokens", False), template, self.stop_token_ids]
        return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()

    @cached_property
    def without_mask(self) -> "Codec":
        """As before a mask token was added. No text holds a mask, and all methods share their tokens."""
        tokenizer = self.tokenizer
        if not tokenizer.is_fast or tokenizer.convert_ids_to_tokens(len(tokenizer) - 1) != MASK_TOKEN:
            return self
        rules = json.loads(tokenizer.backend_tokenizer.to_str())
        rules["added_tokens"] = [token for token in rules["added_tokens"] if token["content"] != MASK_TOKEN]
        plain = copy.copy(tokenizer)
        # transformers has no way to take a token back.
        plain._tokenizer = type(tokenizer.backend_tokenizer).from_str(json.dumps(rules))
        codec = copy.copy(self)
        codec.tokenizer = plain
        return codec

    def encode_prompt(self, prompt: Prompt, tools: Tools | None = None, *, continuing: bool = False) -> list[int]:
        """A string is a user message if there is a template, else raw text. Ids are taken as they are."""
        if not isinstance(prompt, str):
            require(
                isinstance(prompt, Sequence) and not isinstance(prompt, bytes),
                f"a prompt is a string, or a list of messages or token ids, not {type(prompt).__name__}",
            )
            require(len(prompt) > 0, "the prompt is empty; give it some text")
            if not isinstance(prompt[0], Mapping):
                return self.check_token_ids(prompt)
        self.check_characters(len(text := self._render_prompt(prompt, tools, continuing)))
        [token_ids] = self._encode_rendered([text])
        return token_ids

    def encode_text(self, text: str, *, special_tokens: bool) -> list[int]:
        """Raw text, with no template. `special_tokens` adds what the tokenizer adds, such as BOS."""
        return self.encode_texts([valid_unicode(text)], special_tokens=special_tokens)[0]

    def encode_texts(self, texts: list[str], *, special_tokens: bool) -> list[list[int]]:
        if not texts:
            return []
        options = {"add_special_tokens": special_tokens, "return_attention_mask": False, "verbose": False}
        codec = self.without_mask if any(MASK_TOKEN in text for text in texts) else self
        return codec.tokenizer(texts, **options)["input_ids"]

    def decode(self, token_ids: Sequence[int], *, special_tokens: bool = False) -> str:
        if self._hidden is not None and not special_tokens:
            token_ids, special_tokens = [token for token in token_ids if token not in self._hidden], True
        return self.tokenizer.decode(
            token_ids, skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False
        )

    def check_token_ids(self, token_ids: Sequence[Any]) -> list[int]:
        size = len(self.tokenizer)
        for token in token_ids:
            if isinstance(token, bool) or not isinstance(token, Integral) or not 0 <= int(token) < size:
                raise UserError(f"{token!r} is not a token id of this tokenizer, whose ids are 0 to {size - 1}")
        return [int(token) for token in token_ids]

    def check_spelling(self, token_ids: Sequence[Any], text: str) -> list[int]:
        """A stored answer's ids, once it is clear that this tokenizer wrote them."""
        answer = self.check_token_ids(token_ids)
        # Not equality: a stop string cuts the text inside a token.
        require(
            text.strip() in self.decode(answer),
            "`token_ids` do not spell `text` with this tokenizer; run predict again with a model that shares it",
        )
        return answer

    def render_conversation(self, messages: Sequence[Mapping[str, Any]], tools: Tools | None = None) -> list[Turn]:
        """A turn for each answer, except one that opens the conversation and so has no prompt."""
        template, standard, tools = self._require_template(), standard_messages(messages), self._tools(tools)
        for weight in {message.get("weight", 1) for message in standard if is_answer(message)} - {1}:
            raise UserError(f"an answer has the weight {weight:g}, and only 0 and 1 can be honoured")
        return [
            Turn(*map(valid_unicode, template.turn(standard[:index], message, tools)))
            for index, message in enumerate(standard)
            if index > 0 and is_answer(message)
        ]

    def render_exchange(self, prompt: str, answer: str, tools: Tools | None = None) -> list[Turn]:
        """An answer to a string prompt, which is read as `encode_prompt` reads it."""
        if self._template is None:
            return [Turn(self._render_prompt(prompt, tools), valid_unicode(answer))]
        return self.render_conversation([_user_message(prompt), {"role": "assistant", "content": answer}], tools)

    def encode_turns(self, conversations: Sequence[Sequence[Turn]]) -> list[list[Document]]:
        """For each rendered conversation, documents in which every answer is supervised once, through its stop token.

        Each supervised run follows exactly `encode_prompt` of the messages before it. That takes one document,
        unless the template rewrites earlier turns. Many conversations at once are faster than one by one.
        """
        # Every turn repeats all before it, so one long conversation is too much to tokenise at once.
        batches = batched(chain.from_iterable(conversations), lambda turn: sum(map(len, turn)), _CHARACTERS_AT_ONCE)
        encoded = chain.from_iterable(map(self._encode_batch, batches))
        return [_merge(islice(encoded, len(conversation))) for conversation in conversations]

    def _encode_batch(self, turns: list[Turn]) -> Iterator[tuple[list[int], list[int]]]:
        prompts = self._encode_rendered([turn.prompt for turn in turns])
        wholes = self._encode_rendered([turn.prompt + turn.answer for turn in turns])
        return zip(prompts, map(self._answer_ids, turns, prompts, wholes), strict=True)

    def _answer_ids(self, turn: Turn, prompt: list[int], whole: list[int]) -> list[int]:
        if whole[: len(prompt)] == prompt:
            answer = whole[len(prompt) :]
        else:  # A token spans the join, but decoding starts from the prompt's own tokens.
            answer = self.encode_text(turn.answer, special_tokens=False)
        return answer if answer and answer[-1] in self.stop_token_ids else [*answer, self.eos_token_id]

    def _render_prompt(self, prompt: Prompt, tools: Tools | None, continuing: bool = False) -> str:
        if isinstance(prompt, str):
            message = _user_message(prompt)
            if self._template is None and not tools:
                return valid_unicode(message["content"])
            prompt = [message]
        template, messages = self._require_template(), standard_messages(prompt)
        return valid_unicode(template.prompt(messages, self._tools(tools), continuing=continuing))

    def _encode_rendered(self, texts: list[str]) -> list[list[int]]:
        # A template writes its own BOS.
        return self.encode_texts(texts, special_tokens=self._template is None)

    def _tools(self, tools: Tools | None) -> Tools | None:
        own = standard_tools(tools)
        return self.tools if own is None else own

    def _require_template(self) -> ChatTemplate:
        if self._template is None:
            raise UserError(
                "messages and tools need a chat template, and this tokenizer has none; "
                "use an instruct model, or give the prompt as text"
            )
        return self._template


def valid_unicode(text: str) -> str:
    """JSON and command lines can hold half of a surrogate pair, on which tokenizers fail obscurely."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"the text holds a broken character, {text[error.start]!a}; remove it") from None
    return text


def _user_message(prompt: str) -> dict[str, str]:
    require(prompt.strip(), "the prompt is empty; give it some text")
    return {"role": "user", "content": prompt}


def _merge(turns: Iterable[tuple[list[int], list[int]]]) -> list[Document]:
    """Let each (prompt, answer) go on from the document before it, if the prompt begins with that."""
    documents: list[Document] = []
    for prompt, answer in turns:
        earlier = documents[-1].token_ids if documents else None
        # Strictly longer: two answers that touched would read as one.
        continues = earlier is not None and len(prompt) > len(earlier) and prompt[: len(earlier)] == earlier
        flags = documents.pop().supervised if continues else []
        flags += [False] * (len(prompt) - len(flags)) + [True] * len(answer)
        documents.append(Document(prompt + answer, flags))
    return documents
