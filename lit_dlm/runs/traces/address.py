"""Answers from a server with OpenAI's chat API."""

import json
from collections.abc import Mapping
from typing import Any

import urllib3

from lit_dlm.data.chat.messages import MESSAGE_KEYS, Message, standard_messages
from lit_dlm.data.chat.tools import Tools
from lit_dlm.errors import UserError, require
from lit_dlm.runs.traces.answering import Unavailable

BUSY = (408, 429, 502, 503, 504)
RETRY = urllib3.Retry(4, allowed_methods=None, status_forcelist=(*BUSY, 500), backoff_factor=1, raise_on_status=False)
TIMEOUT = urllib3.Timeout(connect=30, read=1800)
#: These may be about one request. Any other status is about the server, the address or the key.
OF_THE_REQUEST = (400, 413, 422, 500)


class Address:
    """`settings` are the fields of every request, such as `model`. The key goes only into a header."""

    def __init__(self, url: str, key: str | None, settings: Mapping[str, Any], connections: int) -> None:
        try:
            parts = urllib3.util.parse_url(url)
        except ValueError:
            parts = urllib3.util.Url()
        require(
            parts.scheme in ("http", "https") and parts.host and not (parts.auth or parts.query or parts.fragment),
            "--url must be like http://127.0.0.1:8000/v1, with no user, password or query.",
        )
        require(not key or (key.isascii() and key.isprintable()), "The API key has a character that no header holds.")
        self._url, self._key, self._settings = f"{url.rstrip('/')}/chat/completions", key, settings
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self.pool = urllib3.PoolManager(headers=headers, maxsize=connections, retries=RETRY, timeout=TIMEOUT)

    def __call__(self, index: int, history: list[Message], tools: Tools | None) -> dict[str, Any]:
        body = {**self._settings, "messages": list(map(_as_sent, history))} | ({"tools": tools} if tools else {})
        try:
            response = self.pool.request("POST", self._url, body=json.dumps(body).encode(), redirect=False)
        except urllib3.exceptions.HTTPError as error:
            raise Unavailable(f"{self._url} does not answer: {self._quoted(getattr(error, 'reason', error))}") from None
        text = response.data.decode(errors="replace")
        if response.status != 200:
            kind = UserError if response.status in OF_THE_REQUEST else Unavailable
            raise kind(f"the server answered {response.status}: {self._quoted(text)}")
        try:
            reply = json.loads(text)
            choice = reply["choices"][0]
            [message] = standard_messages([{"content": None, **choice["message"], "role": "assistant"}])
            reason, usage = choice["finish_reason"], reply.get("usage") or {}
            require(reason not in ("abort", "error", "content_filter"), "it did not end")
            message = {key: value for key, value in message.items() if key in MESSAGE_KEYS}
            return {"message": message, "finish_reason": reason, "prompt_tokens": usage.get("prompt_tokens")}
        except (UserError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise UserError(f"the server's reply is no finished chat completion: {self._quoted(text)}") from None

    def _quoted(self, said: object) -> str:
        """A server may repeat the request's headers in its error, and errors are stored."""
        text = str(said)
        if self._key:
            in_json = json.dumps(self._key)[1:-1]
            for spelling in (in_json.replace("/", "\\/"), in_json, self._key):
                text = text.replace(spelling, "[key]")
        return " ".join(text.split())[:300]


def _as_sent(message: Message) -> Message:
    sent = {key: value for key, value in message.items() if key in MESSAGE_KEYS and key != "weight"}
    if "tool_calls" in sent:
        sent["tool_calls"] = [call | {"function": _with_text(call["function"])} for call in sent["tool_calls"]]
    return sent


def _with_text(function: dict[str, Any]) -> dict[str, Any]:
    """The API has a call's arguments as a JSON string."""
    given = function["arguments"]
    return function | {"arguments": given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)}
