"""The API's routes, in the place of FastChat's."""

import asyncio
import base64
import hmac
from collections.abc import Awaitable
from functools import partial
from typing import Any

import numpy
from api_answers import ChatAnswer, CompletionAnswer  # type: ignore[import-not-found]
from api_errors import ApiError, add_handlers  # type: ignore[import-not-found]
from api_requests import Chat, Completion, Embeddings  # type: ignore[import-not-found]
from api_workers import Pool  # type: ignore[import-not-found]
from fastapi import Request
from fastapi.routing import APIRoute
from fastchat.constants import WORKER_API_EMBEDDING_BATCH_SIZE
from fastchat.protocol.api_protocol import APITokenCheckRequest
from fastchat.protocol.openai_api_protocol import ModelCard, ModelPermission


class RequireKey:
    """--api-keys shows in the process list and the log, and /api/v1/chat/completions ignores it."""

    def __init__(self, app: Any, key: bytes) -> None:
        self.app = app
        self.key = key

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        scheme, _, given = dict(scope.get("headers", [])).get(b"authorization", b"").partition(b" ")
        if scope["type"] == "lifespan" or (scheme.lower() == b"bearer" and hmac.compare_digest(given, self.key)):
            await self.app(scope, receive, send)
            return
        refusal = ApiError(401, "Missing or wrong API key.", "invalid_api_key")
        await refusal.response({"WWW-Authenticate": "Bearer"})(scope, receive, send)


async def _unless_gone(request: Request, work: Awaitable[Any]) -> Any:
    """A client that leaves takes its request from the worker. All that can follow the body is its leaving."""
    working, gone = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, gone], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else ApiError(499, "The client left.").response()
    finally:
        working.cancel()
        gone.cancel()


def _card(name: str) -> Any:
    return ModelCard(id=name, root=name, permission=[ModelPermission()])


class Routes:
    def __init__(self, controller_url: str) -> None:
        self.pool = Pool(controller_url)

    async def models(self) -> Any:
        return {"object": "list", "data": [_card(name) for name in await self.pool.models()]}

    async def model(self, name: str) -> Any:
        if name not in await self.pool.models():
            raise await self.pool.missing(name)
        return _card(name)

    async def chat(self, body: Chat, request: Request) -> Any:
        return await _unless_gone(request, self.pool.run(body.model, ChatAnswer(body).by))

    async def completion(self, body: Completion, request: Request) -> Any:
        return await _unless_gone(request, self.pool.run(body.model, CompletionAnswer(body).by))

    async def embeddings(self, body: Embeddings, request: Request) -> Any:
        if not (model := body.model or request.path_params.get("model_name")):
            raise ApiError(400, "model: Field required", "invalid_value", "model")
        if not all(body.input):
            raise ApiError(400, "input: an empty text has no embedding. Leave it out.", "invalid_value", "input")
        return await _unless_gone(request, self._embeddings(model, body))

    async def _embeddings(self, model: str, body: Embeddings) -> Any:
        async def embed(texts: list[str], worker: Any) -> Any:
            return await worker.call("worker_get_embeddings", {"model": model, "input": texts})

        vectors, tokens, size = [], 0, WORKER_API_EMBEDDING_BATCH_SIZE
        for start in range(0, len(body.input), size):
            reply = await self.pool.run(model, partial(embed, body.input[start : start + size]))
            vectors += reply["embedding"]
            tokens += reply["token_num"]
            if body.dimensions not in (None, len(vectors[0])):
                message = f"dimensions: {model} gives {len(vectors[0])}, and FastChat cannot change that. Leave it out."
                raise ApiError(400, message, "unsupported_parameter", "dimensions")
        if body.encoding_format == "base64":
            vectors = [base64.b64encode(numpy.array(vector, "<f4").tobytes()).decode() for vector in vectors]
        data = [{"object": "embedding", "embedding": vector, "index": index} for index, vector in enumerate(vectors)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": model, "usage": usage}

    async def token_check(self, body: APITokenCheckRequest) -> Any:
        async def count(item: Any, worker: Any) -> Any:
            prompt = await worker.prompt(item.model, {"prompt": item.prompt})
            tokens, context = prompt["tokens"], prompt["context_length"]
            return {"fits": tokens + item.max_tokens <= context, "tokenCount": tokens, "contextLength": context}

        return {"prompts": [await self.pool.run(item.model, partial(count, item)) for item in body.prompts]}

    async def responses(self) -> None:
        raise ApiError(400, "FastChat has no Responses API. Use /v1/chat/completions.", "unsupported_endpoint")


def replace_routes(app: Any, controller_url: str) -> None:
    app.router.routes[:] = [route for route in app.router.routes if not isinstance(route, APIRoute)]
    routes = Routes(controller_url)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/completions")(routes.completion)
    app.post("/v1/embeddings")(routes.embeddings)
    app.post("/v1/responses")(routes.responses)
    # FastChat's additions to OpenAI's.
    app.post("/v1/engines/{model_name}/embeddings")(routes.embeddings)
    app.post("/api/v1/chat/completions")(routes.chat)
    app.post("/api/v1/token_check")(routes.token_check)
    add_handlers(app)
