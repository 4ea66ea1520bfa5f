"""logs."""

import sys
import time

from gpufleet.agent.core.common import HostError
from gpufleet.agent.probe import log_tails
from gpufleet.cli.context import Context, report
from gpufleet.cli.installed import installed
from gpufleet.services.base import PlannedService
from gpufleet.text import printable
from gpufleet.transport.remote import Remote, on_each
from gpufleet.transport.snapshots import PROBE_SECONDS

RETRY_SECONDS = 5


def _follow(remote: Remote, services: list[PlannedService], lines: int, heartbeats: bool) -> None:
    """Each call goes on where the last one ended, so a host that is away for a while loses no line."""
    cursors: dict[str, str | None] = dict.fromkeys(one.name for one in services)
    read, is_lost = remote.call(log_tails.after, log_tails.WAIT_SECONDS + 2 * PROBE_SECONDS), False
    while True:
        try:
            tails = read(services[0].layout, cursors, lines, heartbeats)
        except HostError as failure:
            if not is_lost:
                print(printable(f"{remote.name}: {failure.message}. Trying again."), file=sys.stderr, flush=True)
            is_lost = True
            time.sleep(RETRY_SECONDS)
            continue
        is_lost = False
        for name, tail in tails.items():
            cursors[name] = tail["cursor"]
            sys.stdout.write("".join(f"{remote.name} {name} | {printable(line)}\n" for line in tail["lines"]))
        sys.stdout.flush()


def logs(
    inventory: str, limit: str | None, service: str | None, lines: int, follow: bool = False, heartbeats: bool = False
) -> int:
    context = Context(inventory, limit)
    _, found, failures = installed(context, service)
    if follow:
        status = report(failures)
        on_each(found, lambda name: _follow(context.remotes[name], found[name], lines, heartbeats))
        return status

    def read(name: str) -> dict[str, list[str]]:
        cursors: dict[str, str | None] = dict.fromkeys(one.name for one in found[name])
        tails = context.remotes[name].call(log_tails.after, 2 * PROBE_SECONDS)(
            found[name][0].layout, cursors, lines, heartbeats
        )
        return {service: tail["lines"] for service, tail in tails.items()}

    texts, lost = on_each(found, read)
    for name, by_service in texts.items():
        for service_name, shown in by_service.items():
            print(f"==> {name}: {service_name} <==", *map(printable, shown), "", sep="\n")
    return report(failures | lost)
