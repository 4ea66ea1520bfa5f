"""What a deploy would do."""

from collections.abc import Collection, Iterator
from typing import Any

from rich.text import Text

from gpufleet.agent.core.common import HostError, mask_credentials
from gpufleet.errors import PlanProblem
from gpufleet.fleet.fleet import Fleet, InventoryError
from gpufleet.plan.changes import Changes
from gpufleet.plan.diff import host_diff
from gpufleet.plan.model import HostPlan, Plan, StackPlan
from gpufleet.plan.refusals import missing_dependencies, missing_inputs, refusals
from gpufleet.plan.spread import Spread
from gpufleet.report.terminal import hanging
from gpufleet.services.base import PlannedService, Process

DIFF_STYLES = {"-": "red", "+": "green", "@": "bold"}
MAINTENANCE = "in maintenance; a deploy drains and stops what it still runs"


def _pinned(stack: str | None, managed: bool) -> str | None:
    return stack if managed and stack != "auto" else None


def _stack(plan: HostPlan, stack: StackPlan) -> dict[str, Any]:
    return {
        "id": stack.id,
        "name": stack.lock.name,
        "device": stack.build.accelerator,
        "reason": stack.reason,
        "passed_over": stack.passed_over,
        "services": [service.name for service in plan.services_on(stack)],
    }


def _service(service: PlannedService) -> dict[str, Any]:
    process = service.process or Process([], {}, {})
    return {
        "name": service.name,
        "kind": service.spec.kind,
        "stack": service.lock.name if service.lock else _pinned(service.spec.stack, service.managed),
        "gpus": [gpu.index for gpu in service.gpus],
        "command": process.command,
        "env": {name: mask_credentials(value) if "://" in value else value for name, value in process.env.items()},
        "files": process.files,
        "bind": service.bind,
        "ports": service.ports,
    }


def _replicas(host: str, spread: Spread) -> dict[str, Any]:
    return {
        "name": spread.name,
        "wanted": spread.wanted,
        "here": spread.names_on[host],
        "spans": next((one.hosts for one in spread.replicas if one.hosts[1:] and host in one.hosts), []),
        "reason": spread.reasons[host],
        "summary": spread.summary(host),
    }


def _notes(problems: list[PlanProblem]) -> list[dict[str, str]]:
    return [{"check": problem.check, "message": problem.message, "fix": problem.fix} for problem in problems]


def _missing_for_downloads(changes: Changes, fleet: Fleet) -> list[PlanProblem]:
    try:
        if not changes.bundle and (changes.stack_is_due or changes.models):
            fleet.download_env(changes.plan.host)
    except InventoryError as error:
        return [PlanProblem("service.config", f"{one.key}: {one.message}", one.fix) for one in error.mistakes]
    return []


def host_document(
    plans: Plan, name: str, chosen: Collection[str], failure: HostError | None, fleet: Fleet, diff: bool = False
) -> dict[str, Any]:
    plan = plans[name]
    changes = Changes.of(plan, fleet.workspace)
    settings = plan.host.settings
    stack: str | None
    if changes:
        stack, reason = (
            (plan.stack.lock.name, plan.stack.reason) if plan.stack else (None, "its services are all under serve")
        )
        problems = [*refusals(changes), *missing_dependencies(changes, plans, chosen)]
    else:
        stack = _pinned(settings.stack, settings.managed)
        reason = "it does not answer" if plan.host.deployed else MAINTENANCE if settings.managed else "unmanaged"
        problems = (
            [PlanProblem("host.reachable", failure.message, failure.fix)] if failure and plan.host.deployed else []
        )
    device = plan.stack.build.accelerator if plan.stack else "cuda" if plan.must_have_gpus else "cpu"
    return {
        "stack": stack,
        "device": device if changes else None,
        "reason": reason,
        "passed_over": plan.stack.passed_over if plan.stack else {},
        "stacks": [_stack(plan, one) for one in plan.stacks.values()],
        "services": [_service(service) for service in plan.services],
        "replicas": [_replicas(name, spread) for spread in plan.spreads.values()],
        "changes": list(changes.steps()) if changes and not problems else [],
        "problems": _notes(problems),
        "warnings": _notes([*missing_inputs(changes), *_missing_for_downloads(changes, fleet)] if changes else []),
        "notes": _notes(changes.notes if changes else plan.notes),
    } | ({"diff": list(host_diff(changes)) if changes else []} if diff else {})


def plan_text(hosts: dict[str, dict[str, Any]]) -> Iterator[Text]:
    for name, host in hosts.items():
        own = f"stack {host['stack']} on {host['device']}" if host["stack"] else "no stack of its own"
        what = own if host["device"] else "left alone"
        yield Text.assemble((name, "bold"), f": {what} ({host['reason']})")
        for other, why in host["passed_over"].items():
            yield Text(f"  not {other}: {hanging(why, 4)}", style="dim")
        for stack in host["stacks"][bool(host["stack"]) :]:
            users = f" for {', '.join(stack['services'])}" * bool(stack["services"])
            yield Text(f"  stack {stack['name']} on {stack['device']}{users} ({stack['reason']})")
            yield from (
                Text(f"    not {other}: {hanging(why, 6)}", style="dim") for other, why in stack["passed_over"].items()
            )
        yield from (Text(f"  {one['name']}: {hanging(one['summary'], 4)}") for one in host["replicas"])
        for service in host["services"] if host["device"] else []:
            gpus = f", GPU {','.join(map(str, service['gpus']))}" if service["gpus"] else ""
            yield Text(f"  {service['name']}: {service['kind']} at {service['bind']}:{service['ports']['port']}{gpus}")
        yield from (Text(f"  will {hanging(step, 4)}", style="cyan") for step in host["changes"])
        yield from (
            Text(f"    {hanging(line, 4)}", style=DIFF_STYLES.get(line[0], "dim")) for line in host.get("diff", [])
        )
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
