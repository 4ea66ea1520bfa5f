"""What FastChat's parts must do before their release counts as good. Releases store these calls."""

from __future__ import annotations

import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.common import HostError, Json
from ..probe.model_task import EMBED, GENERATE
from . import fastchat, fastchat_tasks
from .judging import EMBED_CHECK, ModelError, text_fault, vector_fault, wrong_answer
from .web import CALL_SECONDS, Refused, Silent, fetch

if TYPE_CHECKING:
    from ..protocol.results import ApiKey, Result, Sample, Samples

CHECKS = {GENERATE: "fastchat.generate", EMBED: EMBED_CHECK}


def _worker_fault(url: str, status: Json, sample: Sample, timeout: float) -> str | None:
    if status["task"] == GENERATE:
        return text_fault(fastchat.generate(url, sample["prompt"], timeout), sample)
    try:
        return vector_fault(fastchat_tasks.vectors_of(url, sample["texts"], status["dimensions"], timeout))
    except ModelError as error:
        return vector_fault({"fault": error.message})


def worker(url: str, controller_url: str, flag: str, samples: Samples, timeout: float) -> Result:
    """A starting worker gets no clients until it has answered rightly. `samples` lacks the tasks that are waived.

    While `flag` is there it reports no models: for a minute after the last touch or, with text in it, until it is
    started again. A worker that already serves is judged but left in, so a mistyped sample takes nothing down.
    """
    hold = Path(flag)
    try:
        status = fastchat.status(url, CALL_SECONDS)
    except HostError as failure:
        if samples and (isinstance(failure, Refused) or hold.exists()):
            with suppress(OSError):  # a full disk must not stop a rollback
                hold.touch()
        return fastchat.reaches_controller(controller_url, CALL_SECONDS) or {"error": failure.message}
    held, task = not status["model_names"], status.get("task", "")
    if task in samples:
        if held:
            with suppress(OSError):
                hold.touch()
        fault = _worker_fault(url, status, samples[task], timeout)
        if fault:
            if held:
                with suppress(OSError):
                    hold.write_text(fault)
            return wrong_answer(f"it {fault}", CHECKS[status["task"]])
    if hold.exists():
        hold.unlink()
        joining = {"worker_name": url, "check_heart_beat": True, "worker_status": fastchat.status(url, CALL_SECONDS)}
        with suppress(HostError):  # `joined` tells of a controller that is away
            fetch(f"{controller_url}/register_worker", CALL_SECONDS, "POST", joining)
    return fastchat.joined(url, controller_url, CALL_SECONDS)


def _shared_task(workers: list[str]) -> str | None:
    """None if one is silent or is a stock worker, or if they differ."""
    try:
        tasks: set[str | None] = {fastchat.status(url, CALL_SECONDS).get("task") for url in workers}
    except HostError:
        return None
    return tasks.pop() if len(tasks) == 1 else None


def _answer_rightly(workers: list[str], sample: Sample, timeout: float) -> bool:
    try:
        return not any(_worker_fault(url, fastchat.status(url, CALL_SECONDS), sample, timeout) for url in workers)
    except HostError:
        return False


def _api_fault(
    url: str, controller_url: str, model: str, workers: list[str], key: ApiKey | None, sample: Sample, timeout: float
) -> str | None:
    if "prompt" in sample:
        text = fastchat.api_stream(url, controller_url, model, workers, sample["prompt"], key, timeout)
        return None if "untried" in text else text_fault(text, sample)
    vectors = fastchat.api_embed(url, controller_url, model, workers, sample["texts"], key, timeout)
    return None if "untried" in vectors else vector_fault(vectors)


def _registered(controller_url: str, models: dict[str, Samples]) -> dict[str, list[str]]:
    """The workers of each of those models that has some. After the controller's start they need a moment."""
    deadline = time.monotonic() + fastchat.REJOIN_SECONDS
    while True:
        listed = fastchat.registry(controller_url, [], CALL_SECONDS)
        workers = listed["workers"] or {}
        found = {model: [url for url in workers if model in workers[url]] for model in models}
        found = {model: urls for model, urls in found.items() if urls}
        if found or listed.get("uptime", float("inf")) > fastchat.REJOIN_SECONDS or time.monotonic() > deadline:
            return found
        time.sleep(0.5)


def api(url: str, controller_url: str, models: dict[str, Samples], key: ApiKey | None, timeout: float) -> Result:
    """One model of each task answers through the API. `models` has each one's samples, by task.

    The API is blamed only for what its workers get right themselves, and passes while it has none.
    """
    fastchat.expect_api(url)
    tried: set[str] = set()
    for model, workers in _registered(controller_url, models).items():
        task = _shared_task(workers)
        if task is None or task in tried or task not in models[model]:
            continue
        sample = models[model][task]
        verdict: Result = {"patience": 0}
        try:
            fault = _api_fault(url, controller_url, model, workers, key, sample, timeout / 2)
        except HostError as failure:
            fault, verdict = f"fails: {failure.message}", {} if isinstance(failure, Silent) else verdict
        if fault is None:
            tried.add(task)
        elif _answer_rightly(workers, sample, timeout / 4):
            return {"error": f"through it, {model} {fault}. Its workers answer rightly themselves", **verdict}
    return {}
