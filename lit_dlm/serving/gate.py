"""What a request has to pass before it is parsed: the key, and the size and type of its body."""

import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lit_dlm.serving.errors import ApiError

MAX_BODY_BYTES = 8 << 20
MAX_COMMAS = 300_000  # They bound the number of values, which take far longer to check than text.
_TOO_LARGE = f"The request's body has more than {MAX_BODY_BYTES:,} bytes."


class Gate:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._key = app, api_key and api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            self._check(scope, Headers(scope=scope))
            unread = [await _whole_body(receive)]
        except ApiError as error:
            return await error.response()(scope, receive, send)

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)

    def _check(self, scope: Scope, headers: Headers) -> None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self._key and scope["path"] != "/health":
            is_right = secrets.compare_digest(key.strip().encode("latin-1"), self._key)
            if not is_right or scheme.lower() != "bearer":
                raise ApiError(401, "Give the server's key as `Authorization: Bearer KEY`.", code="invalid_api_key")
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise ApiError(413, _TOO_LARGE)
        # A web page may post any other type to this machine without asking.
        if scope["method"] == "POST" and not headers.get("content-type", "").lower().startswith("application/json"):
            raise ApiError(400, "The request needs the header `Content-Type: application/json`.")


async def _whole_body(receive: Receive) -> Message:
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(413, _TOO_LARGE)
        if not message.get("more_body"):
            if body.count(b",") > MAX_COMMAS:
                raise ApiError(413, f"The request's body has more than {MAX_COMMAS:,} commas.")
            return {"type": "http.request", "body": bytes(body)}
    return message
