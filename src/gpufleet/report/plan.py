"""What a deploy would do."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from rich.text import Text

from gpufleet.agent.core.common import HostError, mask_credentials
from gpufleet.errors import PlanProblem
from gpufleet.plan.changes import Changes
from gpufleet.plan.model import Plan
from gpufleet.report.terminal import hanging
from gpufleet.services.base import PlannedService, Process

MAINTENANCE = "in maintenance; a deploy drains and stops what it still runs"


def _service(service: PlannedService) -> dict[str, Any]:
    process = service.process or Process([], {}, {})
    return {
        "name": service.name,
        "kind": service.spec.kind,
        "gpus": [gpu.index for gpu in service.gpus],
        "command": process.command,
        "env": {name: mask_credentials(value) if "://" in value else value for name, value in process.env.items()},
        "files": process.files,
        "bind": service.bind,
        "ports": service.ports,
    }


def _notes(problems: list[PlanProblem]) -> list[dict[str, str]]:
    return [{"check": problem.check, "message": problem.message, "fix": problem.fix} for problem in problems]


def host_document(
    plans: Plan, name: str, chosen: Collection[str], failure: HostError | None, workspace: Path
) -> dict[str, Any]:
    plan = plans[name]
    changes = Changes.of(plan, workspace)
    settings = plan.host.settings
    stack: str | None
    if changes:
        stack, reason = changes.stack.lock.name, changes.stack.reason
        problems = [*changes.refusals(), *changes.missing_dependencies(plans, chosen)]
    else:
        stack = settings.stack if settings.managed and settings.stack != "auto" else None
        reason = "it does not answer" if plan.host.deployed else MAINTENANCE if settings.managed else "unmanaged"
        problems = (
            [PlanProblem("host.reachable", failure.message, failure.fix)] if failure and plan.host.deployed else []
        )
    return {
        "stack": stack,
        "device": changes.stack.build.accelerator if changes else None,
        "reason": reason,
        "passed_over": changes.stack.passed_over if changes else {},
        "services": [_service(service) for service in plan.services],
        "changes": list(changes.steps()) if changes and not problems else [],
        "problems": _notes(problems),
        "warnings": _notes(list(changes.missing_inputs()) if changes else []),
        "notes": _notes(changes.notes if changes else plan.notes),
    }


def plan_text(hosts: dict[str, dict[str, Any]]) -> Iterator[Text]:
    for name, host in hosts.items():
        what = f"stack {host['stack']} on {host['device']}" if host["device"] else "left alone"
        yield Text.assemble((name, "bold"), f": {what} ({host['reason']})")
        for other, why in host["passed_over"].items():
            yield Text(f"  not {other}: {hanging(why, 4)}", style="dim")
        for service in host["services"] if host["device"] else []:
            gpus = f", GPU {','.join(map(str, service['gpus']))}" if service["gpus"] else ""
            yield Text(f"  {service['name']}: {service['kind']} at {service['bind']}:{service['ports']['port']}{gpus}")
        yield from (Text(f"  will {hanging(step, 4)}", style="cyan") for step in host["changes"])
        for label, style, notes in (
            ("REFUSED", "bold red", host["problems"]),
            ("WARN a deploy will stop here:", "yellow", host["warnings"]),
            ("note:", "yellow", host["notes"]),
        ):
            for note in notes:
                fix = f"\nfix: {note['fix']}" if note["fix"] else ""
                yield Text.assemble("  ", (label, style), " ", hanging(note["message"] + fix, 4))
        if host["device"] and not host["changes"] and not host["problems"]:
            yield Text("  no changes")
