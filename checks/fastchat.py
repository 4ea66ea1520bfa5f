"""FastChat's calls, each tried from the host that makes it."""

import re
from collections.abc import Collection, Iterator
from urllib.parse import urlsplit

from gpufleet.services.base import PlannedService, is_kind
from gpufleet.services.fastchat import CONTROLLER, FROM, REGISTRY, Controller, Member, Worker, controller_of, workers_of
from gpufleet.services.openai import models_behind
from gpufleet.settings import is_loopback
from gpufleet.validation import Finding, Host, blocked, check, fail, ok, skip, unknown, warn


def _open_port(service: PlannedService, clients: str) -> str:
    if service.listener and is_loopback(service.listener.address):
        return f"It listens on {service.listener.address} only; make it listen on {service.address}."
    return f"Let {clients} reach TCP port {service.port} of {service.host}: check the firewalls and routes of both."


def _controller_answers(host: Host, controller: PlannedService) -> Finding:
    if cause := host.fault(controller, "service.running"):
        return blocked(cause)
    if error := host.result(controller, CONTROLLER)["error"]:
        cause = host.fault(controller, "service.config")
        return blocked(cause) if cause else host.wedged(controller, f"{controller.name} does not answer: {error}")
    calls = {one.host: host.result_or_none(one, CONTROLLER) for one in controller.clients if one.host != host.name}
    errors = [call["error"] for call in calls.values() if call]
    if len(errors) > 1 and all(errors):
        return fail(f"no other host reaches {controller.name}: {errors[0]}", _open_port(controller, "the workers"))
    return ok(f"{controller.name} answers at {controller.url}")


@check("fastchat.controller", services=[Controller, Member], needs=["host.proxy"])
def reaches_controller(host: Host, service: PlannedService) -> Iterator[Finding]:
    """The controller answers, and the workers, the API and the web UI reach it.

    A broken link is reported on the caller's host; if several hosts call and none gets through, on the controller's.
    """
    controller = controller_of(service)
    if controller is service:
        yield _controller_answers(host, controller)
    elif cause := host.fault(controller, "fastchat.controller"):
        yield blocked(cause)
    elif error := host.result(service, CONTROLLER)["error"]:
        yield fail(f"{service.name} cannot reach {controller.label}: {error}", _open_port(controller, host.name))
    else:
        yield ok(f"{service.name} reaches {controller.label}")


def _advertised(worker: PlannedService) -> str:
    """An unmanaged worker's own arguments tell what it registers as. Without the flag it is localhost:21002."""
    command = " ".join(worker.listener.command) if worker.listener else ""
    if worker.managed or not re.search(r"fastchat\.serve\.\w*worker", command):
        return worker.url
    given = re.search(r"--worker-addr\w*[ =](\S+)", command)
    return given[1] if given else "http://localhost:21002"


def _cut_off(host: Host, worker: PlannedService, failed: Collection[str]) -> Finding | None:
    """A host that is cut off breaks its links both ways, and fastchat.controller has reported that."""
    causes = {
        client.host: cause
        for client in worker.clients
        if client.host in failed
        and (cause := host.fault(worker if isinstance(client.spec, Controller) else client, "fastchat.controller"))
    }
    return next(iter(causes.values())) if len(causes) == len(failed) else None


@check("fastchat.worker-address", services=[Worker], needs=["service.running"])
def worker_is_reached(host: Host, worker: PlannedService) -> Iterator[Finding]:
    """The controller, the API and the web UI reach the address that the worker advertises.

    Reported on the worker's host.
    """
    clients = {client.host: client for client in worker.clients if client.host != host.name}
    calls = {name: call for name in clients if (call := host.result_or_none(worker, FROM.of(name)))}
    failed = {name: call["error"] for name, call in calls.items() if call["error"]}
    advertised = urlsplit(_advertised(worker))
    if advertised.port != worker.port or (clients and is_loopback(advertised.hostname or "")):
        message = f"{worker.name} advertises {advertised.geturl()}, where its callers do not find it"
        yield fail(message, fix=f"Start it with --worker-address {worker.url}.")
    elif error := host.result(worker, FROM.of(host.name))["error"]:
        cause = host.fault(worker, "service.config")
        yield (blocked(cause) if cause else host.wedged(worker, f"{worker.name} does not answer its own host: {error}"))
    elif failed and (cause := _cut_off(host, worker, failed)):
        yield blocked(cause)
    elif failed:
        message = f"{', '.join(failed)} cannot reach {worker.name} at {worker.url}: {next(iter(failed.values()))}"
        yield fail(message, _open_port(worker, ", ".join(failed)))
    elif silent := [client for name, client in clients.items() if name not in calls]:
        cause = host.fault(silent[0], "host.reachable")
        yield blocked(cause) if cause else unknown(f"{worker.name}: it was not tried from {silent[0].host}")
    else:
        yield ok(f"{worker.name} is reached at {worker.url} from {', '.join(calls) or 'its own host'}")


def _is_at(worker: PlannedService, address: str) -> bool:
    if worker.examined:
        return address in (worker.url, _advertised(worker))
    return urlsplit(address).hostname == worker.address


def _unlocated(workers: list[PlannedService[Worker]], models: list[str]) -> PlannedService[Worker] | None:
    """A worker of those models whose host is silent or in maintenance, and so has no known address."""
    for worker in workers:
        if worker.address is None and set(models) <= set(worker.spec.served_names(worker.managed)):
            return worker
    return None


def _unknown_workers(host: Host, controller: PlannedService) -> Iterator[Finding]:
    registry, workers = host.result(controller, REGISTRY), workers_of(controller)
    fix = f"Stop it, and close port {controller.port} to all but the fleet. Then: {host.restart(controller)}"
    if registry["workers"] is None:
        statuses = [host.result_or_none(worker, FROM.of(worker.host)) for worker in workers]
        known = {
            *(name for status in statuses if status for name in status.get("models", [])),
            *models_behind(controller),
        }
        if foreign := sorted(set(registry["models"]) - known):
            yield fail(f"no worker of the inventory serves {foreign!r}, which {controller.name} lists", fix)
        else:
            yield unknown(
                f"{controller.name} lists only known models, but a stock controller does not list its workers"
            )
        return
    planned = {worker.url for worker in workers}
    others = {
        address: models
        for address, models in registry["workers"].items()
        if address not in planned and not any(_is_at(worker, address) for worker in workers)
    }
    for address, models in others.items():
        if worker := _unlocated(workers, models):
            workers.remove(worker)
            yield skip(f"{address!r} may be {worker.label}, which was not examined and has no address in the inventory")
        else:
            yield fail(
                f"{address!r} is registered for {models!r} and receives prompts, but is not in the inventory", fix
            )
    if not others:
        yield ok(f"{controller.name} lists no unknown worker")


def _registered(host: Host, worker: PlannedService, models: list[str]) -> Finding:
    controller, status = controller_of(worker), host.result(worker, FROM.of(host.name))
    if _advertised(worker) in host.result(controller, REGISTRY).get("silent", []):
        message = f"{worker.name} is registered, but {controller.label} passes it over: its last check got no answer"
        return warn(message, f"If that lasts, see why: {host.read_log(controller)}")
    message = f"{worker.name} is registered for {', '.join(models)}"
    if template := status.get("template"):
        message += f", and prompts chats by {template}"
    if fault := status.get("template_fault"):
        return warn(f"{message}: {fault}", "Set its conv_template, or give it a stack with a newer transformers.")
    return ok(message)


@check("fastchat.registry", services=[Controller, Worker], needs=["fastchat.controller", "fastchat.worker-address"])
def registry_equals_inventory(host: Host, service: PlannedService) -> Iterator[Finding]:
    """The registered workers are exactly the inventory's.

    An unknown worker is reported on the controller's host. An unmanaged controller lists only models, so it is at best
    unknown. A worker whose host is silent or in maintenance, and has no `address`, excuses one entry for its models.
    A worker's finding names its [chat template](fastchat.md#chat-templates), and warns if the model's own is broken.
    """
    controller = controller_of(service)
    registry = host.result(controller, REGISTRY)
    if registry["error"]:
        yield unknown(f"the registry of {controller.label} could not be read: {registry['error']}")
    elif controller is service:
        yield from _unknown_workers(host, controller)
    elif is_kind(service, Worker):
        models = host.result(service, FROM.of(host.name)).get("models", service.spec.served_names(service.managed))
        listed = (
            registry["models"] if registry["workers"] is None else registry["workers"].get(_advertised(service), [])
        )
        if models and set(models) <= set(listed):
            yield _registered(host, service, models)
        elif not models and (cause := host.fault(service, "fastchat.generate", "model.embeddings")):
            yield blocked(cause)
        elif not models and host.snapshot.lease.busy:
            yield unknown(f"{service.name} is out of the rotation while a deploy drains or judges it")
        elif not models:
            message = (
                f"{service.name} is kept out of the rotation: it was drained, or it failed its sample at its start"
            )
            yield fail(message, host.restart(service))
        else:
            yield host.wedged(service, f"{service.name} runs, but {controller.label} does not list it")
