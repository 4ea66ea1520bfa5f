"""Calls to any server of the OpenAI API."""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator

from ..core import trust
from ..core.common import HostError
from ..probe.model_size import purpose_of
from ..probe.model_task import EMBED, GENERATE
from . import judging, streams
from .web import CALL_SECONDS, TOKENS, Rejected, answers, fetch, parse, streamed

if TYPE_CHECKING:
    from ..protocol.results import ApiKey, Embedding, Generation, Result, Samples


def token_of(key: ApiKey | None) -> str | None:
    return (key.get("value") or trust.read(key["file"], trust.TEXT_LIMIT).decode()) if key else None


def _stream_error(error: Any) -> judging.ModelError:
    message = error.get("message") or error.get("text") or error if isinstance(error, dict) else error
    return judging.ModelError(f"an error inside the stream: {' '.join(str(message).split())[-300:]}")


def _choices(event: streams.Event) -> Iterator[tuple[str, str | None]]:
    """The text and the finish_reason of a chunk. One that only counts tokens has no choice."""
    try:
        chunk = json.loads(event.data)
    except ValueError:
        chunk = None
    if event.type == "error" or (isinstance(chunk, dict) and chunk.get("error")):
        raise _stream_error(chunk.get("error") or chunk if isinstance(chunk, dict) else event.data)
    if event.type != "message":  # such as a ping
        return
    try:
        if chunk.get("object") == "error" or chunk.get("error_code"):  # the second is FastChat's
            raise _stream_error(chunk)
        for choice in (chunk["choices"] or [])[:1]:
            yield str(choice.get("text") or ""), choice.get("finish_reason")
    except (LookupError, TypeError, AttributeError):
        raise HostError(f"the stream holds no completion: {event.data[:200]!r}") from None


def completion(url: str, model: str, prompt: str, key: ApiKey | None, timeout: float) -> Generation:
    """Stream a completion. The result has the text so far, also beside an error."""
    body = {"model": model, "prompt": prompt, "temperature": 0, "max_tokens": TOKENS, "stream": True}
    token, deadline = token_of(key), time.monotonic() + timeout
    text, finish = "", None
    try:
        with streamed(f"{url}/v1/completions", timeout, body, token) as response:
            for event in streams.events(streams.blocks(response, deadline)):
                if event.data.strip() == "[DONE]":
                    return judging.stream_outcome(text, finish)
                for piece, reason in _choices(event):
                    text, finish = text + piece, reason or finish
    except HostError as failure:
        return {**judging.stream_outcome(text, finish, failure), "rejected": isinstance(failure, Rejected)}
    return judging.stream_outcome(text, finish, HostError("the stream ended with no [DONE]"))


def embeddings(
    url: str, model: str, texts: list[str], key: ApiKey | None, timeout: float, size: int | None = None
) -> Embedding:
    def ask(seconds: float) -> Any:
        body = {"model": model, "input": texts}
        reply = parse(url, *fetch(f"{url}/v1/embeddings", seconds, "POST", body, token_of(key)))
        try:
            return [entry["embedding"] for entry in sorted(reply["data"], key=lambda entry: entry.get("index", 0))]
        except (LookupError, TypeError, AttributeError):
            raise HostError(f"{url} gave no embeddings: {str(reply)[:200]}") from None

    return judging.ask_twice(ask, size, timeout)


def generate(
    url: str, page: str, statuses: list[int], model: str, prompt: str, key: ApiKey | None, timeout: float
) -> Generation:
    """`page` must first give one of `statuses`, so that another program on the port gets neither key nor prompt."""
    answers(url + page, CALL_SECONDS, statuses)
    # The process on an engine's port is seldom the one that computes.
    return {**completion(url, model, prompt, key, timeout), "busy": None}


def embed(
    url: str,
    page: str,
    statuses: list[int],
    model: str,
    texts: list[str],
    key: ApiKey | None,
    timeout: float,
    folder: str | None = None,
    size: int | None = None,
) -> Embedding:
    """The vectors must have the size of the model in `folder`, or else `size`."""
    answers(url + page, CALL_SECONDS, statuses)
    try:
        return embeddings(url, model, texts, key, timeout, purpose_of(Path(folder))[1] if folder else size)
    except HostError as failure:
        return {"error": failure.message, "rejected": isinstance(failure, Rejected), "busy": None}


def ready(
    url: str,
    page: str,
    statuses: list[int],
    model: str,
    samples: Samples,
    check: str,
    key: ApiKey | None,
    timeout: float,
) -> Result:
    """The model answers one of its samples rightly. It has two where its task is not known.

    A refusal is tried again, since a server may open its port before it has loaded. `check` is what waives its text.
    """
    answers(url + page, CALL_SECONDS, statuses)
    if GENERATE in samples:
        result = completion(url, model, samples[GENERATE]["prompt"], key, timeout)
        if result["text"] or not result["error"]:
            fault = judging.text_fault(result, samples[GENERATE])
            return judging.wrong_answer(f"{model} {fault}", check) if fault else {}
        if EMBED not in samples or not result.get("rejected"):
            return {"error": result["error"]}
    fault = judging.vector_fault(embeddings(url, model, samples[EMBED]["texts"], key, timeout))
    return judging.wrong_answer(f"{model} {fault}", judging.EMBED_CHECK) if fault else {}
