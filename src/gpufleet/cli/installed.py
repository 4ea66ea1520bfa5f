"""Choosing among the services that gpufleet runs."""

import sys

from gpufleet.agent.core.common import HostError
from gpufleet.cli.context import Context
from gpufleet.errors import UsageError, suggest
from gpufleet.fleet.ranges import host_ranges
from gpufleet.plan.model import Plan
from gpufleet.services.base import PlannedService


def narrow(context: Context, service: str | None) -> None:
    """Keep only the hosts that have that service."""
    if service is not None:
        names = {host: [found.name for found in context.fleet.services[host]] for host in context.hosts}
        context.hosts = [host for host in context.hosts if context.fleet.hosts[host].declares(service)]
        if not context.hosts:
            fix = suggest(service, {name for found in names.values() for name in found})
            raise UsageError(f"none of these hosts has a service {service!r}\n  fix: {fix}")


def installed(
    context: Context, service: str | None
) -> tuple[Plan, dict[str, list[PlannedService]], dict[str, HostError]]:
    """The chosen services that gpufleet runs, by host."""
    narrow(context, service)
    context.hosts = context.deployed()
    plan, failures = context.plan()
    found = {}
    for name in context.hosts:
        if snapshot := plan[name].snapshot:
            chosen = [one for one in plan[name].services if service in (None, one.name, plan[name].entry_of(one.name))]
            if error := snapshot.errors.get("services"):
                failures[name] = HostError(
                    f"its services could not be read: {error}", f"invoke validate --limit {name}"
                )
            elif snapshot.state.refusal and not snapshot.services:
                failures[name] = HostError(*snapshot.state.refusal)
            elif absent := [one.name for one in chosen if one.name not in snapshot.services]:
                failures[name] = HostError(f"not deployed: {', '.join(absent)}", f"invoke deploy --limit {name}")
            found[name] = [one for one in chosen if one.name in snapshot.services]
    if not failures and not any(found.values()):
        print(f"{host_ranges(context.hosts)}: no {'such ' * bool(service)}service runs there.", file=sys.stderr)
    return plan, {name: services for name, services in found.items() if services}, failures
