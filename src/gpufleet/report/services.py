"""A service's state, its models, and the URL at which its clients find it."""

from typing import Any

from gpufleet.plan.model import HostPlan
from gpufleet.services.base import LOOPBACK, PlannedService, archives_of, is_kind
from gpufleet.services.gateway import Gateway
from gpufleet.services.language import Backend, LanguageService
from gpufleet.services.openai import OpenAIFront, models_behind
from gpufleet.settings import is_wildcard, with_port


def _url(host: HostPlan, service: PlannedService) -> str | None:
    """Where it listens on all addresses, the host's own is the one to hand out."""
    if is_kind(service, Gateway):
        return service.spec.public_url(service, host.address)
    if is_wildcard(service.bind):
        return f"{service.spec.scheme}://{with_port(host.address or LOOPBACK, service.port)}"
    return service.url if service.address else None


def _models(service: PlannedService) -> list[str]:
    """By the names that clients ask for."""
    if is_kind(service, OpenAIFront):
        return list(models_behind(service))
    if is_kind(service, Backend):
        return service.spec.served_names(service.managed)
    if is_kind(service, LanguageService):
        return [service.spec.model]
    return [archive.name for archive in archives_of(service.spec, service.workspace)]


def service_state(host: HostPlan, service: PlannedService) -> dict[str, Any]:
    seen = host.snapshot.services.get(service.name) if host.snapshot else None
    url = _url(host, service)
    if host.snapshot is None or "services" in host.snapshot.errors:
        state = "maintenance" if service.maintenance else "unknown"
    elif service.name in host.snapshot.withdrawn:
        state = "taken out"
    elif seen is None:
        state = "not deployed" if service.managed else "running" if service.listener else "stopped"
    elif seen.state == "running" and not service.listener and host.is_undeployed(service):
        state, url = "running with earlier settings", None
    else:
        state = "starting" if seen.state == "running" and not service.listener else seen.state
    return {
        "name": service.name,
        "kind": service.spec.kind,
        "state": state,
        "uptime": round(seen.uptime) if seen and seen.uptime is not None else None,
        "recent_exits": len(seen.exits) if seen else 0,
        "url": url,
        "models": _models(service),
        "gpus": [gpu.index for gpu in service.gpus],
    }
