"""What FastChat's workers and API answer. Each worker is asked only for what its task is."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gpufleet.agent.probe.model_task import EMBED, GENERATE
from gpufleet.agent.trials.fastchat_gates import CHECKS
from gpufleet.services.base import PlannedService
from gpufleet.services.fastchat import Worker, controller_of
from gpufleet.services.fastchat_fronts import Api, models_behind, spec_of
from gpufleet.validation import Finding, Host, blocked, check, fail, ok, skip, unknown


def _task(host: Host, worker: PlannedService) -> str | None:
    """As planned or, failing that, as a trial found it."""
    results = {task: host.tried(worker, task) for task in CHECKS}
    found = (result.get("task", task) for task, result in results.items() if result and not result["error"])
    return spec_of(worker).task_of(worker) or next(found, None)


def _untried(host: Host, worker: PlannedService, task: str, result: dict[str, Any]) -> Finding:
    if "fix" in result:
        return unknown(f"{worker.name} was not tried: {result['untried']}", result["fix"])
    if cause := host.fault(worker, "service.config"):
        return blocked(cause)
    return fail(
        f"{worker.name} is meant to {task}, but {result['untried']}", "Correct its task or model in the inventory."
    )


def _no_answer(host: Host, worker: PlannedService, message: str, busy: bool) -> Finding:
    silent = (host.tried(worker, f"from {host.name}") or {}).get("error")
    if cause := host.gpu_fault(worker) or (silent and host.fault(worker, "fastchat.worker-address")):
        return blocked(cause)
    if busy:
        return fail(
            f"{message}. It is computing, so it may be overloaded", "Add workers, or raise its sample's timeout."
        )
    return replace(host.wedged(worker, message), fix=f"See why: {host.read_log(worker)}")


def _wrong_answer(host: Host, worker: PlannedService, message: str) -> Finding:
    if cause := host.gpu_fault(worker) or host.fault(worker, "model.files", "gpu.compute", "gpu.p2p"):
        return blocked(cause)
    return fail(message, fix="Check its weights, dtype and GPUs. If this model is right to, give it its own sample.")


def _of_worker(host: Host, worker: PlannedService, task: str) -> Finding:
    known = _task(host, worker)
    if known not in (None, task):
        return skip(f"{worker.name}: its task is to {known}")
    sample, result = spec_of(worker).sample, host.trial(worker, task)
    if "untried" in result:
        return _untried(host, worker, task, result)
    if result["error"] and known is None and task == EMBED and (cause := host.fault(worker, CHECKS[GENERATE])):
        return blocked(cause)
    if result["error"]:
        what = "does not finish a stream" if task == GENERATE else "gives no embeddings"
        return _no_answer(host, worker, f"{worker.name} {what}: {result['error']}", bool(result.get("busy")))
    if task == GENERATE:
        verdict = sample.verdict(worker.name, result["text"])
        return ok(verdict) if sample.accepts(result["text"]) else _wrong_answer(host, worker, verdict)
    if result["fault"]:
        return _wrong_answer(host, worker, f"{worker.name} gives wrong embeddings: {result['fault']}")
    cosines = f"a cosine of {result['like']:.2f}, and unlike ones {result['unlike']:.2f}"
    return ok(f"{worker.name} gives vectors of {result['size']} values that repeat; like texts have {cosines}")


def _api_fault(model: str, worker: PlannedService, task: str, result: dict[str, Any]) -> str | None:
    if task == EMBED:
        fault = result["error"] or result["fault"]
        return f"does not give the embeddings of {model}: {fault}" if fault else None
    if result["error"]:
        return f"does not stream {model}: {result['error']}"
    return (
        None if spec_of(worker).sample.accepts(result["text"]) else f"streams garbage from {model}: {result['text']!r}"
    )


def _of_api(host: Host, api: PlannedService, model: str, workers: list[PlannedService], task: str) -> Finding:
    result = host.tried(api, f"{'stream' if task == GENERATE else 'embed'} {model}")
    fault = _api_fault(model, workers[0], task, result) if result and "untried" not in result else None
    if result and "untried" not in result and not fault:
        done = f"streams {model} to a proper end" if task == GENERATE else f"gives the embeddings of {model}"
        return ok(f"{api.name} {done}")
    if ignoring := next((worker for worker in workers if CHECKS[task] in worker.ignored and not result), None):
        return skip(f"{api.name}: {model} is not tried, since {ignoring.host} ignores this check")
    causes = [
        host.fault(api, "fastchat.controller"),
        host.fault(controller_of(api), "fastchat.registry"),
        *(host.fault(worker, "fastchat.registry", CHECKS[task]) for worker in workers),
    ]
    if cause := next(filter(None, causes), None):
        return blocked(cause)
    if fault:
        return fail(f"{api.name} {fault}", fix=f"See why: {host.read_log(api)}")
    reason = result["untried"] if result else "not each of its workers could be tried first"
    return unknown(f"{api.name}: {model} was not tried: {reason}")


def _does(host: Host, workers: list[PlannedService], task: str) -> bool:
    """Where no worker's task is known, a model counts as generating, so that it is reported once."""
    known = {_task(host, worker) for worker in workers} - {None}
    return task in (known or {GENERATE})


def _answers(host: Host, service: PlannedService, task: str) -> Iterator[Finding]:
    if isinstance(service.spec, Worker):
        yield _of_worker(host, service, task)
    elif models := {name: workers for name, workers in models_behind(service).items() if _does(host, workers, task)}:
        yield from (_of_api(host, service, model, workers, task) for model, workers in models.items())
    else:
        yield skip(f"{service.name} has no workers that {task}")


@check("fastchat.generate", reads_log=True, services=[Worker, Api], needs=["service.running"])
def streams_sane_text(host: Host, service: PlannedService) -> Iterator[Finding]:
    """Each worker that generates, and the API for each such model, streams sane text to a proper end.

    A stock worker is tried only when it is idle and its task is known.
    """
    return _answers(host, service, GENERATE)


@check("model.embeddings", reads_log=True, services=[Worker, Api], needs=["service.running"])
def vectors_are_right(host: Host, service: PlannedService) -> Iterator[Finding]:
    """Vectors have the model's size, repeat, and put like texts nearer than unlike ones.

    That is for each worker that embeds, and through the API for each such model.
    """
    return _answers(host, service, EMBED)
