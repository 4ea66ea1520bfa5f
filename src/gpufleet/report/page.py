"""One HTML page that needs nothing beside it, not even scripts."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from gpufleet.plan.model import HostPlan
from gpufleet.plan.occupancy import Occupancy
from gpufleet.report.entries import FAULTS, ORDER, merged, tally
from gpufleet.report.machines import by_host_and_check
from gpufleet.report.services import service_state
from gpufleet.report.templates import render
from gpufleet.services.base import PlannedService
from gpufleet.services.fastchat import Controller, Worker, call_between
from gpufleet.validation.engine import Validation
from gpufleet.validation.findings import Finding, Status
from gpufleet.validation.waivers import Waiver, waivers_of

# In a larger fleet, the hosts and links that are well are folded away.
UNFOLDED = 12
SUBJECTS = ("host", "driver", "gpu", "stack", "toolkit", "extensions", "model", "service")


@dataclass(frozen=True)
class Link:
    client: str
    upstream: PlannedService
    status: Status
    reason: str


def _links(validation: Validation, hosts: set[str]) -> Iterator[Link]:
    """Each call between FastChat's parts, as the host that makes it found it."""
    for upstream in (
        service
        for host in validation.plan.values()
        for service in host.services
        if isinstance(service.spec, Controller | Worker)
    ):
        for client in (client for client in upstream.clients if {client.host, upstream.host} & hosts):
            result = validation.results.get(call_between(client, upstream))
            if result:
                yield Link(client.label, upstream, "fail" if result["error"] else "pass", result["error"] or "")
            elif client.maintenance or upstream.maintenance:
                yield Link(client.label, upstream, "skip", "in maintenance")
            elif silent := [one.host for one in (upstream, client) if one.host in validation.unreachable]:
                yield Link(client.label, upstream, "unknown", f"{silent[0]} does not answer")
            elif upstream.examined and not upstream.listener:
                yield Link(client.label, upstream, "fail", f"{upstream.name} does not listen")
            else:
                yield Link(client.label, upstream, "unknown", "it was not tried")


def _gpus(host: HostPlan) -> Iterator[dict[str, Any]]:
    if host.snapshot:
        occupancy = Occupancy(host)
        for gpu in host.snapshot.driver.gpus:
            ours = dict.fromkeys(filter(None, map(occupancy.owner, gpu.processes or [])))
            planned = [f"{one.name} (planned)" for one in host.services if gpu in one.gpus and one.name not in ours]
            others = min(gpu.used_mib, occupancy.others_mib(gpu))
            yield {
                "gpu": gpu,
                "faults": occupancy.faults(gpu),
                "holders": [*ours, *planned, *map(str, occupancy.unknown_processes(gpu))],
                "ours": round(100 * (gpu.used_mib - others) / (gpu.total_mib or 1)),
                "others": round(100 * others / (gpu.total_mib or 1)),
            }


def _service(plan: HostPlan, service: PlannedService, cells: dict[str, list[Finding]]) -> dict[str, Any]:
    """A failure that it rests on counts as its own."""
    own = [one.cause or one for found in cells.values() for one in found if one.service == service.name]
    status = min((one.status for one in own), key=ORDER.index, default="skip")
    return service_state(plan, service) | {"host": service.host, "status": status}


def _host(plan: HostPlan, cells: dict[str, list[Finding]]) -> dict[str, Any]:
    snapshot = plan.snapshot
    facts = [
        *dict.fromkeys(gpu.name for gpu in (snapshot.driver.working_gpus if snapshot else [])),
        *([f"driver {snapshot.driver.version}"] if snapshot and not snapshot.driver.error else []),
        *dict.fromkeys(found.name for stack in plan.stacks.values() if (found := plan.installed(stack))),
    ]
    status = min((found[0].status for found in cells.values()), key=ORDER.index)
    faults = tuple(check for check, found in cells.items() if found[0].status in FAULTS)
    return {
        "faults": faults,
        "name": plan.host.name,
        "cells": cells,
        "status": status,
        "facts": facts,
        "gpus": list(_gpus(plan)),
        "services": [_service(plan, service, cells) for service in plan.services],
    }


def _measurements(findings: list[Finding]) -> list[dict[str, Any]]:
    """Those of one check, name and unit side by side, the lowest first."""
    alike = defaultdict(list)
    for finding in findings:
        for one in finding.measurements:
            labels = ", ".join(f"{name} {text}" for name, text in one.labels.items())
            alike[finding.check, one.name, one.unit].append((one.value, finding.host, labels, finding.status))
    return [
        {"check": check, "name": name, "unit": unit, "rows": sorted(rows)}
        for (check, name, unit), rows in alike.items()
    ]


def _waivers(findings: list[Finding], validation: Validation) -> dict[Waiver, list[str]]:
    """The hosts of each. What an acceptance left out counts until the next."""
    hosts: dict[Waiver, dict[str, None]] = defaultdict(dict)
    for name in dict.fromkeys(finding.host for finding in findings):
        plan = validation.plan[name]
        acceptance = plan.snapshot.acceptance if plan.snapshot else None
        untested = [Waiver("its acceptance", acceptance.untested)] if acceptance and acceptance.untested else []
        for waiver in [*waivers_of(plan.host), *untested]:
            hosts[waiver][name] = None
    for finding in (finding for finding in findings if finding.is_gap):
        hosts[Waiver(finding.check, finding.message)][finding.host] = None
    return {waiver: list(names) for waiver, names in hosts.items()}


def _column_order(check: str) -> tuple[int, str]:
    subject = check.partition(".")[0]
    return SUBJECTS.index(subject) if subject in SUBJECTS else len(SUBJECTS), subject


def page(findings: list[Finding], ok: bool, validation: Validation) -> str:
    table = by_host_and_check(findings)
    hosts = [_host(validation.plan[name], cells) for name, cells in table.items()]
    # A fault that one host has alone must not be lost behind one that many share.
    alike = Counter(host["faults"] for host in hosts)
    hosts.sort(key=lambda host: (ORDER.index(host["status"]), alike[host["faults"]]))
    shown = {finding.check for finding in findings if finding.status != "skip" or finding.is_gap}
    checks = sorted((check for check in validation.checks if check in shown), key=_column_order)
    links = sorted(_links(validation, set(table)), key=lambda link: ORDER.index(link.status))
    entries = merged(finding for finding in findings if finding.status in FAULTS)
    places = {
        (host, one.finding.check): place for place, one in reversed(list(enumerate(entries, 1))) for host in one.hosts
    }
    return render(
        "page.html.j2",
        ok=ok,
        tally=tally(findings),
        time=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        entries=entries,
        places=places,
        services=[service for host in hosts for service in host["services"]],
        hosts=hosts,
        checks=checks,
        links=links,
        measurements=_measurements(findings),
        waivers=_waivers(findings, validation),
        simulated=[name for name, one in validation.load.hosts.items() if one.is_simulated] if validation.load else [],
        faults=FAULTS,
        unfolded=UNFOLDED,
    )
