"""One request from its arrival to its last byte."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lit_dlm.engine.results import Progress
from lit_dlm.engine.steering import SchemaError
from lit_dlm.errors import UserError
from lit_dlm.serving.errors import ApiError, json_response
from lit_dlm.serving.protocol import StreamOptions
from lit_dlm.serving.responses import Responder
from lit_dlm.serving.worker import Order, Worker

log = logging.getLogger(__name__)

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Answering(Response):
    """Sends an order's answers, and cancels it as soon as the client has gone. With `stream` they go in chunks."""

    def __init__(self, worker: Worker, order: Order, responder: Responder, stream: StreamOptions | None) -> None:
        super().__init__()
        self._worker, self._order, self._responder, self._stream = worker, order, responder, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watching = asyncio.create_task(self._watch(receive))
        try:
            if self._stream:
                await self._send_chunks(self._stream, send)
            else:
                await (await self._whole())(scope, receive, send)
        except ConnectionError:
            pass
        finally:
            watching.cancel()
            self._worker.cancel(self._order)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._worker.cancel(self._order)

    async def _reports(self) -> AsyncIterator[tuple[int, Progress]]:
        left = len(self._order.tickets)
        while left:
            if (news := await self._order.news.get()) is None:
                raise ConnectionError
            if error := news[1].error:
                is_foreseen = isinstance(error, UserError)
                if isinstance(error, SchemaError) or (is_foreseen and self._order.changes_method):
                    raise ApiError(400, f"With this request's settings, decoding has failed. {error}")
                log.error(f"An answer has failed: {error}", exc_info=None if is_foreseen else error)
                raise ApiError(500, str(error) if is_foreseen else "Decoding has failed. The server's log says why.")
            left -= news[1].result is not None
            yield news

    async def _whole(self) -> Response:
        try:
            replies = {index: report.result async for index, report in self._reports() if report.result}
        except ApiError as error:
            return error.response()
        return json_response(self._responder.whole([replies[index] for index in sorted(replies)]))

    async def _send_chunks(self, options: StreamOptions, send: Send) -> None:
        async def event(data: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": more})

        responder = self._responder
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for index, report in self._reports():
                for chunk in responder.chunks(index, report):
                    usage = responder.usage() if options.continuous_usage_stats else None
                    await event(json.dumps(chunk | {"usage": usage} if usage or options.include_usage else chunk))
            if options.include_usage:
                await event(json.dumps(responder.chunk_of([]) | {"usage": responder.usage()}))
        except ApiError as error:
            await event(json.dumps(error.body))
        await event("[DONE]", more=False)
