"""prune."""

from collections.abc import Iterator

from rich.text import Text

from gpufleet.agent.actions import prune as pruning
from gpufleet.agent.core.common import HostError, human_size
from gpufleet.agent.protocol.stacks import Leftover
from gpufleet.cli.context import Context, report
from gpufleet.plan.model import HostPlan
from gpufleet.report.terminal import columns, show
from gpufleet.services.base import archives_of
from gpufleet.transport import leases
from gpufleet.transport.remote import on_each

PRUNE_SECONDS = 1800


def _planned(host: HostPlan) -> list[str]:
    """What the next deploy would only have to bring again. An entry counts even where it has no replica."""
    assert host.snapshot
    layout, specs = host.snapshot.layout, [*host.host.services.values(), *host.host.offered.values()]
    models = [str(layout.model(ref.id, ref.revision)) for spec in specs for ref in spec.model_refs()]
    archives = [archive.file for one in host.services for archive in archives_of(one.spec, one.workspace)]
    return [*models, *archives, *(name for stack in host.stacks.values() for name in (stack.id, stack.wheel))]


def _rows(name: str, found: list[Leftover], verb: str) -> Iterator[list[str]]:
    downloads = [one for one in found if one["kind"] == "download" and not one["stays"]]
    if downloads:
        yield [name, human_size(sum(one["bytes"] for one in downloads)), f"{len(downloads)} downloaded packages", verb]
    for one in (one for one in found if one not in downloads):
        fate = f"stays: {one['stays']}" if one["stays"] else verb
        yield [name, human_size(one["bytes"]), f"{one['kind']} {one['path']}", fate]


def prune(inventory: str, limit: str | None, yes: bool, timeout: int) -> int:
    context = Context(inventory, limit)
    hosts = context.fleet.hosts
    context.hosts = context.deployed()
    plan, failures = context.plan(timeout)

    def work(name: str) -> list[Leftover]:
        snapshot, remote = plan[name].snapshot, context.remotes[name]
        assert snapshot
        if snapshot.state.refusal:
            raise HostError(*snapshot.state.refusal)
        shared = sorted({path for other, one in hosts.items() if other != name and (path := one.settings.models_dir)})
        arguments = (snapshot.layout, _planned(plan[name]), shared)
        found = remote.call(pruning.leftovers, PRUNE_SECONDS)(*arguments)
        if not yes or all(one["stays"] for one in found):
            return found
        leases.hold(remote, snapshot)
        return remote.call(pruning.free, PRUNE_SECONDS)(*arguments)

    found, lost = on_each([name for name in context.hosts if name not in failures], work)
    rows = [row for name, own in found.items() for row in _rows(name, own, "deleted" if yes else "can go")]
    sizes = [one["bytes"] for own in found.values() for one in own if not one["stays"]]
    size = human_size(sum(sizes))
    total = f"Freed {size}." if yes else f"Nothing was deleted. Add --yes to free {size}."
    table = columns([["HOST", "SIZE", "WHAT", "FATE"], *rows]) if rows else []
    show([*table, Text(total if sizes else "There is nothing to free.")] if found else [])
    return report(failures | lost)
