"""Chats and completions, whole or streamed."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from api_errors import ApiError  # type: ignore[import-not-found]
from api_workers import Lost  # type: ignore[import-not-found]
from fastapi.responses import StreamingResponse

Json = dict[str, Any]


async def _jobs(request: Any, worker: Any) -> list[Json]:
    """The parameters of one generation for each choice."""
    if worker.status.get("task") == "embed":
        message = f"{request.model} gives embeddings, and does not generate. Use /v1/embeddings."
        raise ApiError(400, message, "invalid_value", "model")
    extra = request.extra_sampling()
    lacking = sorted(extra.keys() - set(worker.status.get("sampling", [])))
    if request.sampling().get("logprobs") is not None and not worker.status.get("logprobs", True):
        lacking.append("logprobs")
    if lacking:
        message = f"{lacking[0]}: this worker of {request.model} does not support it. Leave it out."
        raise ApiError(400, message, "unsupported_parameter", lacking[0])
    jobs = []
    for given in request.inputs():
        prompt = await worker.prompt(request.model, given)
        tokens, context, param = prompt["tokens"], prompt["context_length"], next(iter(given))
        if not tokens:
            raise ApiError(400, f"{param}: the model needs some text to go on from.", "invalid_value", param)
        if tokens >= context:
            message = (
                f"This model's maximum context length is {context} tokens, and the prompt has {tokens}. Shorten it."
            )
            raise ApiError(400, message, "context_length_exceeded", param)
        job = request.sampling() | extra | prompt["params"]
        job["max_new_tokens"] = min(request.limit or context, context - tokens)
        job["stop"] = [text for text in [*request.stop, *job["stop"]] if text]  # an empty one would match at once
        # With one seed, all choices would be the same.
        jobs += [job | ({"seed": job["seed"] + number} if "seed" in job else {}) for number in range(request.n)]
    return jobs


class Answer:
    """What chats and completions share."""

    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, request: Any) -> None:
        self.request = request
        self.head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": request.model}

    def choice(self, text: str, logprobs: Json | None) -> Json:
        raise NotImplementedError

    def piece(self, text: str, logprobs: Json | None) -> Json:
        return self.choice(text, logprobs)

    def opening(self) -> list[Json]:
        return []

    def _usage(self, lasts: list[Json]) -> Json:
        """A prompt counts once, however many choices it has."""
        prompt = sum(last["usage"]["prompt_tokens"] for last in lasts[:: self.request.n])
        completion = sum(last["usage"]["completion_tokens"] for last in lasts)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    async def by(self, worker: Any) -> Any:
        jobs = await _jobs(self.request, worker)
        if not self.request.stream:
            return await self._whole(worker, jobs)
        chunks = self._chunks(worker, jobs)
        # Until the first token, a failure can still be an HTTP status, or go to another worker.
        return StreamingResponse(self._events(await anext(chunks), chunks), media_type="text/event-stream")

    async def _whole(self, worker: Any, jobs: list[Json]) -> Json:
        lasts: list[Json] = []
        for start in range(0, len(jobs), self.request.n):  # a prompt at a time, which bounds the connections
            batch = jobs[start : start + self.request.n]
            calls = [asyncio.ensure_future(worker.call("worker_generate", job)) for job in batch]
            try:
                lasts += await asyncio.gather(*calls)
            finally:
                for call in calls:
                    call.cancel()
        choices = [
            {"index": index, "finish_reason": last.get("finish_reason") or "stop"}
            | self.choice(last["text"], last.get("logprobs"))
            for index, last in enumerate(lasts)
        ]
        return self.head | {"object": self.whole_object, "choices": choices, "usage": self._usage(lasts)}

    async def _chunks(self, worker: Any, jobs: list[Json]) -> AsyncIterator[Json]:
        lasts = []
        for index, job in enumerate(jobs):
            pieces, sent, scored = self.opening(), 0, 0
            async for frame in worker.stream(job):
                finish = frame.get("finish_reason")
                # A character whose bytes have not all come yet reads as U+FFFD.
                text = frame["text"] if finish else frame["text"].rstrip("\ufffd")
                if text[sent:] or finish:
                    logprobs = frame.get("logprobs") or {}
                    piece = self.piece(text[sent:], {key: each[scored:] for key, each in logprobs.items()} or None)
                    pieces.append(piece | {"finish_reason": finish})
                    sent, scored = max(sent, len(text)), len(logprobs.get("tokens", []))
                for piece in pieces:
                    yield {"choices": [{"index": index, "finish_reason": None} | piece]}
                pieces = []
            lasts.append(frame)
        if self.request.stream_options.include_usage:
            yield {"choices": [], "usage": self._usage(lasts)}

    async def _events(self, first: Json, rest: AsyncIterator[Json]) -> AsyncIterator[str]:
        def event(data: Json) -> str:
            return f"data: {json.dumps(data, ensure_ascii=False)}\n\n"

        head = self.head | {"object": self.chunk_object}
        yield event(head | first)
        try:
            async for chunk in rest:
                yield event(head | chunk)
        except ApiError as error:
            yield event(error.body)
        except Lost as error:
            print(f"lost a worker of {self.request.model} in a stream: {error}")
            yield event(ApiError(502, "The connection to the model's worker broke.", "worker_lost").body)
        yield "data: [DONE]\n\n"


class ChatAnswer(Answer):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def choice(self, text: str, logprobs: Json | None) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def piece(self, text: str, logprobs: Json | None) -> Json:
        return {"delta": {"content": text} if text else {}}

    def opening(self) -> list[Json]:
        return [{"delta": {"role": "assistant", "content": ""}}]


class CompletionAnswer(Answer):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def choice(self, text: str, logprobs: Json | None) -> Json:
        return {"text": text, "logprobs": logprobs}
