"""Answers in OpenAI's shapes, whole or in chunks."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from lit_dlm.data.chat.replies import Part, message_of
from lit_dlm.engine.results import Logprob, Progress, Reply

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


class Responder(ABC):
    """For one request. Answer i belongs to prompt i // n."""

    id_prefix: str
    whole_kind: str
    chunk_kind: str
    opening: ClassVar[Json | None] = None

    def __init__(
        self, model: str, prompt_lengths: Sequence[int], n: int, token_bytes: Callable[[int], bytes] | None
    ) -> None:
        self._head = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._n, self._token_bytes = n, token_bytes
        self._prompt_tokens, self._new_tokens, self._cached_tokens = sum(prompt_lengths[::n]), 0, 0
        self._counts = Counter[int]()  # by answer, what the subclass numbers

    def whole(self, replies: Sequence[Reply]) -> Json:
        for index, reply in enumerate(replies):
            self._count(index, reply.token_ids, reply)
        choices = [
            self._choice(index, self._whole(reply), reply.logprobs, reply) for index, reply in enumerate(replies)
        ]
        return {**self._head, "object": self.whole_kind, "choices": choices, "usage": self.usage()}

    def chunks(self, index: int, report: Progress) -> Iterator[Json]:
        """The opening and the finish reason each have their own. OpenAI's client finds a call's end by that."""
        self._count(index, report.token_ids, report.result)
        if index not in self._counts:
            self._counts[index] = 0
            if self.opening:
                yield self.chunk_of([self._choice(index, self.opening, None, None)])
        if report.parts or report.logprobs:
            yield self.chunk_of([self._choice(index, self._piece(index, report.parts), report.logprobs, None)])
        if report.result:
            yield self.chunk_of([self._choice(index, self._piece(index, ()), None, report.result)])

    def chunk_of(self, choices: list[Json]) -> Json:
        return {**self._head, "object": self.chunk_kind, "choices": choices}

    def usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._new_tokens,
            "total_tokens": self._prompt_tokens + self._new_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    def _count(self, index: int, token_ids: Sequence[int], reply: Reply | None) -> None:
        self._new_tokens += len(token_ids)
        self._cached_tokens += reply.stats.reused_tokens if reply and index % self._n == 0 else 0

    def _choice(self, index: int, said: Json, logprobs: Sequence[Logprob] | None, reply: Reply | None) -> Json:
        has_called = reply and reply.finish_reason == "stop" and "tool_calls" in reply.message
        return {
            "index": index,
            **said,
            "logprobs": self._logprobs(index, logprobs) if logprobs else None,
            "finish_reason": "tool_calls" if has_called else reply and reply.finish_reason,
        }

    def _token(self, token_id: int, logprob: float) -> Json:
        assert self._token_bytes is not None
        spelt = self._token_bytes(token_id)
        text = spelt.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(spelt)}

    @abstractmethod
    def _whole(self, reply: Reply) -> Json: ...

    @abstractmethod
    def _piece(self, index: int, parts: Sequence[Part]) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, logprobs: Sequence[Logprob]) -> Json: ...


class ChatResponder(Responder):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    opening: ClassVar = {"delta": {"role": "assistant", "content": ""}}

    def _whole(self, reply: Reply) -> Json:
        message = dict(reply.message)
        if calls := message.get("tool_calls"):
            message |= {"content": message["content"] or None, "tool_calls": list(map(_call, calls))}
        return {"message": message}

    def _piece(self, index: int, parts: Sequence[Part]) -> Json:
        delta = {key: value for key, value in message_of(parts).items() if value and key != "role"}
        calls = enumerate(delta.pop("tool_calls", ()), self._counts[index])
        numbered = [{"index": number, **_call(call)} for number, call in calls]
        self._counts[index] += len(numbered)
        return {"delta": delta | ({"tool_calls": numbered} if numbered else {})}

    def _logprobs(self, index: int, logprobs: Sequence[Logprob]) -> Json:
        return {
            "content": [
                self._token(one.token_id, one.logprob)
                | {"top_logprobs": [self._token(*top) for top in one.top.items()]}
                for one in logprobs
            ]
        }


class CompletionResponder(Responder):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def _whole(self, reply: Reply) -> Json:
        return {"text": reply.message["content"]}

    def _piece(self, index: int, parts: Sequence[Part]) -> Json:
        return {"text": "".join(part.value for part in parts)}

    def _logprobs(self, index: int, logprobs: Sequence[Logprob]) -> Json:
        tokens, offsets = [self._token(one.token_id, one.logprob) for one in logprobs], []
        for token in tokens:
            offsets.append(self._counts[index])
            self._counts[index] += sum(byte & 0xC0 != 0x80 for byte in token["bytes"])  # those that start a character
        tops = ([self._token(*top) for top in one.top.items()] for one in logprobs)
        return {
            "tokens": [token["token"] for token in tokens],
            "token_logprobs": [token["logprob"] for token in tokens],
            "top_logprobs": [{token["token"]: token["logprob"] for token in reversed(top)} for top in tops],
            "text_offset": offsets,
        }


def _call(call: Json) -> Json:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
