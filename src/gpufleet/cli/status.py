"""status."""

from typing import Any

from gpufleet.agent.core.common import HostError
from gpufleet.cli.context import Context, report
from gpufleet.plan.model import Plan
from gpufleet.report.gateways import urls_to_hand_out
from gpufleet.report.services import service_state
from gpufleet.report.terminal import as_json, columns, duration, show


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
                    duration(one["uptime"]),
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
            "services": [service_state(plan[name], service) for service in plan[name].services],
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
