"""The routes."""

import asyncio
import base64
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import torch
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import Response

from lit_dlm.engine.asking.grammar import vocabulary_of
from lit_dlm.engine.engine import Engine, Ticket
from lit_dlm.errors import UserError, require
from lit_dlm.methods.base import Method
from lit_dlm.program import package_version
from lit_dlm.serving.answering import Answering
from lit_dlm.serving.errors import ApiError, json_response
from lit_dlm.serving.gate import Gate
from lit_dlm.serving.protocol import (
    ChatRequest,
    CompletionRequest,
    Decoding,
    EmbeddingRequest,
    as_list,
    with_method_settings,
)
from lit_dlm.serving.responses import ChatResponder, CompletionResponder, Responder
from lit_dlm.serving.worker import Order, Worker

COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
EMBEDDED_AT_ONCE = 2048  # tokens between two steps of decoding, or one text
_FORM = re.compile(r"\[|^(constrained-)?(str|int|float|bool)$")  # how pydantic names one


def create_app(
    model: Method,
    engine: Engine,
    name: str,
    *,
    api_key: str | None = None,
    max_queue: int = 256,
    max_tokens: int | None = None,
) -> FastAPI:
    """`max_tokens` is for requests that give none."""
    service = Service(model, Worker(engine, max_queue), name)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with service.worker.running():
            yield

    # The pages of docs would load scripts from elsewhere.
    app = FastAPI(title="lit-dlm", version=package_version(), lifespan=lifespan, docs_url=None, redoc_url=None)
    app.add_middleware(Gate, api_key=api_key)
    for kind in (ApiError, UserError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    chat_body, completion_body = (with_method_settings(one, engine.sampler) for one in (ChatRequest, CompletionRequest))
    described = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "lit-dlm"}
    described["max_model_len"] = model.context_length

    @app.post("/v1/chat/completions")
    async def chat(body: chat_body) -> Response:  # type: ignore[valid-type]
        return await service.chat(body, max_tokens or model.context_length)

    @app.post("/v1/completions")
    async def completions(body: completion_body) -> Response:  # type: ignore[valid-type]
        return await service.complete(body, max_tokens or COMPLETION_TOKENS)

    @app.post("/v1/embeddings")
    async def embeddings(body: EmbeddingRequest, request: Request) -> Response:
        return await service.embed(body, request)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [described]})

    @app.get("/v1/models/{wanted:path}")
    async def one_model(wanted: str) -> Response:
        service.check_model(wanted)
        return json_response(described)

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        service.worker.metrics.show(engine.load)
        return Response(generate_latest(service.worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


class Service:
    """Templates, tokenising and grammars run in threads of their own, so that they hold up no stream and no step."""

    def __init__(self, model: Method, worker: Worker, name: str) -> None:
        self._model, self.worker, self._name = model, worker, name

    def check_model(self, name: str | None) -> None:
        if name and name != self._name:
            raise ApiError(404, f"This server has only the model {self._name}.", "model", "model_not_found")

    async def chat(self, body: ChatRequest, default_length: int) -> Response:
        require(self._model.codec.has_template, "This model has no chat template for `messages`: use /v1/completions.")
        return await self._answer(body, ChatResponder, [body.messages], lambda messages: messages, default_length)

    async def complete(self, body: CompletionRequest, default_length: int) -> Response:
        return await self._answer(body, CompletionResponder, as_list(body.prompt), self._token_ids, default_length)

    async def embed(self, body: EmbeddingRequest, request: Request) -> Response:
        self.check_model(body.model)
        size, context = self._model.backbone.transformer.config.hidden_size, self._model.context_length
        require(body.dimensions in (None, size), f"dimensions can only be {size} with this model.")
        with self.worker.reserving(1):
            texts = await asyncio.to_thread(list, map(self._token_ids, as_list(body.input)))
            longest, vectors = max(map(len, texts)), list[torch.Tensor]()
            require(longest <= context, f"input: {longest} tokens are more than the model's context of {context}.")
            for first in range(0, len(texts), count := max(1, EMBEDDED_AT_ONCE // longest)):
                if await request.is_disconnected():
                    break
                vectors += await self.worker.between_steps(partial(self._model.embed, texts[first : first + count]))
        data = [
            {"object": "embedding", "index": index, "embedding": _written(vector, body)}
            for index, vector in enumerate(vectors)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, texts)))
        return json_response({"object": "list", "model": self._name, "data": data, "usage": usage})

    async def _answer(
        self, body: Decoding, responder: type[Responder], prompts: list[Any], encode: Callable[[Any], Any], length: int
    ) -> Response:
        arrived, settings = time.perf_counter(), body.settings(length)
        self.check_model(body.model)

        def prepare() -> tuple[list[Ticket], Callable[[int], bytes] | None]:
            repeated = [prompt for prompt in map(encode, prompts) for _ in range(body.n)]
            tickets = self.worker.engine.prepare(repeated, settings, streams=body.stream, within_cache=True)
            if settings["logprobs"] is None:
                return tickets, None
            vocabulary = vocabulary_of(self._model.codec, self._model.backbone.vocab_size)
            return tickets, lambda token: vocabulary.decode_bytes([token])

        with self.worker.reserving(len(prompts) * body.n):
            tickets, token_bytes = await asyncio.to_thread(prepare)
        self.worker.submit(order := Order(tickets, arrived, changes_method=bool(body.method_settings())))
        own = responder(self._name, [len(ticket.job.request.token_ids) for ticket in tickets], body.n, token_bytes)
        return Answering(self.worker, order, own, body.stream_options if body.stream else None)

    def _token_ids(self, text: str | list[int]) -> list[int]:
        codec = self._model.codec
        if isinstance(text, str):
            codec.check_characters(len(text))
        token_ids = codec.encode_text(text, special_tokens=True) if isinstance(text, str) else text
        self._model.backbone.check_token_ids(token_ids, "A text")
        return token_ids


def _written(vector: torch.Tensor, body: EmbeddingRequest) -> Any:
    unit = torch.nn.functional.normalize(vector, dim=0)
    if body.encoding_format == "float":
        return unit.tolist()
    return base64.b64encode(unit.numpy().astype("<f4").tobytes()).decode()


async def _refuse(_: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error.response()
        case UserError():
            return ApiError(400, str(error)).response()
        case RequestValidationError():
            return _invalid(error).response()
        case HTTPException():
            is_deep = isinstance(error.__cause__, RecursionError)
            message = "The body is nested too deeply." if is_deep else f"{error.detail}."
            return ApiError(error.status_code, message).response(error.headers)
    return ApiError(500, "The server has failed. Its log says why.").response()


def _invalid(error: RequestValidationError) -> ApiError:
    found = error.errors()
    # Of a field with several forms, the one that came nearest.
    first = max((one for one in found if one["loc"][:2] == found[0]["loc"][:2]), key=lambda one: len(one["loc"]))
    if first["type"] == "json_invalid":
        return ApiError(400, f"The body is not valid JSON: {first['ctx']['error']}.")
    path = [str(part)[:80] for part in first["loc"][1:] if not _FORM.search(str(part))]
    cause = "this server or model does not take it" if first["type"] == "extra_forbidden" else first["msg"]
    cause = cause.removeprefix("Value error, ").removesuffix(".")
    return ApiError(400, f"{'.'.join(path)}: {cause}." if path else f"{cause}.", next(iter(path), None))
