"""Calls to FastChat. None changes the registry: /v1/models and refresh_all_workers would drop silent workers."""

from __future__ import annotations

import json
import time
from difflib import get_close_matches
from typing import TYPE_CHECKING

from ..core.common import HostError, Json, run_script
from ..core.processes import is_busy
from . import openai, streams
from .judging import ModelError, stream_outcome
from .web import CALL_SECONDS, TOKENS, answers, fetch, parse, streamed

if TYPE_CHECKING:
    from ..protocol.results import ApiKey, Embedding, Generation, Models, Registry, Result, WorkerStatus

# Workers come back to a restarted controller at their next heartbeat, which the plan sets well below this.
REJOIN_SECONDS = 15
# The route that ignores FastChat's own keys. A GET is refused with 401 or, if it is open, 405.
API_PAGE = "/api/v1/chat/completions"


def _post(url: str, timeout: float) -> Json:
    result: Json = parse(url, *fetch(url, timeout, "POST"))
    return result


def template(python: str, name: str, timeout: float) -> Result:
    names = run_script(python, "templates", {}, timeout, env={"PYTHONNOUSERSITE": "1"})["names"]
    if name not in names:
        nearest = get_close_matches(name, names, n=1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else f"It has: {', '.join(names)}."
        raise HostError(f"FastChat has no conv_template {name!r}. {hint} For the model's own, write 'chat_template'.")
    return {}


def controller(url: str, timeout: float) -> Models:
    return {"models": _post(f"{url}/list_models", timeout)["models"]}


def status(url: str, timeout: float) -> Json:
    found = _post(f"{url}/worker_get_status", timeout)
    if not isinstance(found, dict) or "model_names" not in found:
        raise HostError(f"{url} gave no worker's status, so another program may have the port")
    return found


def worker(url: str, timeout: float) -> WorkerStatus:
    found = status(url, timeout)
    return {
        "models": found["model_names"],
        "template": found.get("template"),
        "template_fault": found.get("template_fault"),
    }


def registry(url: str, expected: list[str], timeout: float) -> Registry:
    """Read the controller's workers. A young controller is given time for those in `expected` to come back."""
    deadline = time.monotonic() + timeout
    while True:
        code, text = fetch(f"{url}/gpufleet/workers", CALL_SECONDS)
        if code == 404:
            return {"workers": None, "models": controller(url, CALL_SECONDS)["models"]}
        reply = parse(url, code, text)
        # A silent worker gets prompts again when it answers. One with no models has said goodbye.
        silent = reply.get("silent", {})
        workers = {address: models for address, models in {**reply["workers"], **silent}.items() if models}
        if set(expected) <= set(workers) or reply["uptime"] > REJOIN_SECONDS or time.monotonic() > deadline:
            names = sorted({model for models in workers.values() for model in models})
            return {"workers": workers, "models": names, "silent": list(silent), "uptime": reply["uptime"]}
        time.sleep(0.5)


def reaches_controller(url: str, timeout: float) -> Result:
    try:
        controller(url, timeout)
    except HostError as failure:
        # A controller starts in seconds, so there is no use in waiting as long as for a model.
        return {"error": f"its controller cannot be reached: {failure.message}", "patience": 60}
    return {}


def joined(url: str, controller_url: str, timeout: float) -> Result:
    """The worker answers, and its controller lists it."""
    reached = reaches_controller(controller_url, timeout)
    if reached:
        return reached
    listed = registry(controller_url, [], timeout)
    models = worker(url, timeout)["models"]
    if not (set(models) <= set(listed["models"]) if listed["workers"] is None else url in listed["workers"]):
        raise HostError("its controller does not list it")
    return {}


def _event(frame: bytes) -> Json:
    event: Json = json.loads(frame)
    if event.get("error_code"):
        raise ModelError(f"error {event['error_code']} inside the stream: {' '.join(event['text'].split())[-300:]}")
    return event


def generate(url: str, prompt: str, timeout: float, pid: int | None = None) -> Generation:
    body = {"prompt": prompt, "temperature": 0, "max_new_tokens": TOKENS, "echo": False}
    text, finish, deadline = "", None, time.monotonic() + timeout
    try:
        with streamed(f"{url}/worker_generate_stream", timeout, body) as response:
            for event in map(_event, streams.frames(streams.blocks(response, deadline), b"\0")):
                text, finish = event["text"], event.get("finish_reason")
    except HostError as failure:
        busy = bool(pid and time.monotonic() > deadline and is_busy(pid))
        return {**stream_outcome(text, finish, failure), "busy": busy}
    return stream_outcome(text, finish)


def expect_api(url: str) -> None:
    answers(url + API_PAGE, CALL_SECONDS, [401, 405])


def why_not_through(url: str, controller_url: str, model: str, workers: list[str]) -> str | None:
    """No key or prompt may go to an unknown process, on the API's port or in the registry, or to a dead worker."""
    try:
        expect_api(url)
        listed = registry(controller_url, workers, REJOIN_SECONDS)
        if model not in listed["models"]:
            return "the controller has no worker for it"
        serving = [address for address, models in (listed["workers"] or {}).items() if model in models]
        for address in serving if listed["workers"] is not None else workers:
            if address not in workers:
                return f"the controller might send it to {address}"
            status(address, CALL_SECONDS)
    except HostError as failure:
        return failure.message
    return None


def api_stream(
    url: str, controller_url: str, model: str, workers: list[str], prompt: str, key: ApiKey | None, timeout: float
) -> Generation:
    reason = why_not_through(url, controller_url, model, workers)
    return {"untried": reason} if reason else openai.completion(url, model, prompt, key, timeout - REJOIN_SECONDS)


def api_embed(
    url: str, controller_url: str, model: str, workers: list[str], texts: list[str], key: ApiKey | None, timeout: float
) -> Embedding:
    reason = why_not_through(url, controller_url, model, workers)
    return {"untried": reason} if reason else openai.embeddings(url, model, texts, key, timeout - REJOIN_SECONDS)
