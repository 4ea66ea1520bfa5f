"""status."""

from typing import Any

from gpufleet.agent.core.common import HostError
from gpufleet.cli.context import Context, report
from gpufleet.plan.model import HostPlan, Plan
from gpufleet.report.gateways import urls_to_hand_out
from gpufleet.report.terminal import as_json, columns, show
from gpufleet.services.base import PlannedService, is_kind
from gpufleet.services.gateway import Gateway


def _state(host: HostPlan, service: PlannedService) -> dict[str, Any]:
    seen = host.snapshot.services.get(service.name) if host.snapshot else None
    url = service.url if service.address else None
    if is_kind(service, Gateway):
        url = service.spec.public_url(service, host.address)
    if host.snapshot is None or "services" in host.snapshot.errors:
        state = "maintenance" if service.maintenance else "unknown"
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
        "gpus": [gpu.index for gpu in service.gpus],
    }


def _duration(seconds: int | None) -> str:
    if seconds is None:
        return "-"
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size}{unit}"
    return f"{seconds}s"


def _status_rows(hosts: dict[str, Any]) -> list[list[str]]:
    rows = [["HOST", "SERVICE", "STATE", "UP", "EXITS", "GPUS", "URL"]]
    for name, host in hosts.items():
        for one in host["services"]:
            gpus = ",".join(map(str, one["gpus"])) or "-"
            rows.append(
                [
                    name,
                    one["name"],
                    one["state"],
                    _duration(one["uptime"]),
                    str(one["recent_exits"]),
                    gpus,
                    one["url"] or "-",
                ]
            )
        if not host["services"]:
            rows.append([name, "-", "unknown" if host["error"] else "no services", *"----"])
    return rows


def _status_document(plan: Plan, names: list[str], failures: dict[str, HostError]) -> dict[str, Any]:
    return {
        name: {
            "error": failures[name].message if name in failures else None,
            "services": [_state(plan[name], service) for service in plan[name].services],
        }
        for name in names
    }


def status(inventory: str, limit: str | None, format: str, timeout: int) -> int:
    context = Context(inventory, limit)
    plan, failures = context.plan(timeout, with_peers=False)
    hosts = _status_document(plan, context.hosts, failures)
    show(as_json({"hosts": hosts}) if format == "json" else [*columns(_status_rows(hosts)), *urls_to_hand_out(plan)])
    states = {service["state"] for host in hosts.values() for service in host["services"]}
    return report(failures) or int(not states <= {"running", "maintenance"})
