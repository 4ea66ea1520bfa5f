"""Entries with `fleet_replicas` or `span_hosts`."""

from collections.abc import Iterator

from gpufleet.plan.spread import REPLICAS
from gpufleet.validation import Finding, Host, blocked, check, fail, ok, skip


@check(REPLICAS)
def all_have_a_host(host: Host) -> Iterator[Finding]:
    """There is room for all the replicas that the inventory asks for.

    A shortage is the failure of the first host that has the entry. See [replicas](replicas.md).
    """
    for name, spread in host.plan.spreads.items():
        first = next(iter(spread.installed), host.name)
        if not spread.shortage:
            yield ok(f"{name}: {spread.summary(host.name)}")
        elif spread.shortage not in host.plan.shortages:
            yield skip(f"{name}: a shortage says nothing against a host that is being onboarded")
        elif first != host.name and (cause := host.fault(first, REPLICAS)):
            yield blocked(cause)
        else:
            yield fail(spread.shortage.message, spread.shortage.fix)
    if not host.plan.spreads:
        yield skip("the host has no entry with fleet_replicas or span_hosts")
