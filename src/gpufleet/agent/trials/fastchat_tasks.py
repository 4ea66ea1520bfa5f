"""Asking a FastChat worker to do its task, and only once that is known to suit it."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlsplit

from ..core.common import HostError
from ..core.processes import is_busy
from ..probe.model_task import EMBED, GENERATE
from . import fastchat
from .fastchat_stock import StockWorker
from .judging import ModelError, ask_twice
from .web import CALL_SECONDS, Silent, fetch, parse

if TYPE_CHECKING:
    from ..protocol.results import Answer, Embedding, Generation

IDLE_WAIT_SECONDS = 5


def _is_idle(url: str, worker: StockWorker) -> Answer:
    """A lost slot counts as a request, so a worker whose requests fail loses one to trials, and never a second."""
    deadline = time.monotonic() + IDLE_WAIT_SECONDS
    while queued := fastchat.status(url, CALL_SECONDS).get("queue_length"):
        if time.monotonic() > deadline:
            pid = worker.process.get("pid")
            if queued >= worker.slots and pid and not is_busy(pid):
                raise HostError(f"all {worker.slots} of its slots are taken, and it computes nothing")
            return {
                "untried": f"{queued} of its slots are in use or lost, and a stock worker is tried only when idle",
                "fix": "Validate when it has no requests. If it has none now, restart it.",
            }
        time.sleep(0.2)
    return {}


def _suits(url: str, task: str, declared: str | None) -> Answer:
    """It has `untried` unless the worker can be asked to do that."""
    status = fastchat.status(url, CALL_SECONDS)
    found: Answer = {"task": status.get("task"), "dimensions": status.get("dimensions")}
    stock = None if found["task"] else StockWorker(urlsplit(url).port)
    if stock:
        in_files, found["dimensions"] = stock.model()
        # A model that generates can embed too, but not the other way round.
        found["task"] = EMBED if EMBED in (declared, in_files) else in_files or declared
    if found["task"] is None:
        fix = 'Give it "task": "generate" or "embed" in the inventory.'
        return {**found, "untried": "its task is not known, and a wrong request would cost it a slot", "fix": fix}
    if found["task"] != task:
        return {**found, "untried": f"its task is to {found['task']}"}
    return {**found, **_is_idle(url, stock)} if stock else found


def generate(url: str, prompt: str, declared: str | None, pid: int | None, timeout: float) -> Generation:
    found = _suits(url, GENERATE, declared)
    return cast("Generation", found) if "untried" in found else fastchat.generate(url, prompt, timeout, pid)


def vectors_of(url: str, texts: list[str], dimensions: int | None, timeout: float) -> Embedding:
    def ask(seconds: float) -> Any:
        reply = parse(url, *fetch(f"{url}/worker_get_embeddings", seconds, "POST", {"input": texts}))
        if reply.get("error_code"):
            raise ModelError(f"error {reply['error_code']}: {' '.join(reply['text'].split())[-300:]}")
        return reply.get("embedding")

    return ask_twice(ask, dimensions, timeout)


def embed(url: str, texts: list[str], declared: str | None, pid: int | None, timeout: float) -> Embedding:
    found = _suits(url, EMBED, declared)
    if "untried" in found:
        return cast("Embedding", found)
    try:
        return vectors_of(url, texts, found["dimensions"], timeout)
    except ModelError as error:
        return {"fault": error.message}
    except Silent as silent:
        return {"error": silent.message, "busy": bool(pid and is_busy(pid))}
