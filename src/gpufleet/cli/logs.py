"""logs."""

from gpufleet.agent.probe import services
from gpufleet.cli.context import Context, report
from gpufleet.cli.installed import installed
from gpufleet.text import printable
from gpufleet.transport.remote import on_each
from gpufleet.transport.snapshots import PROBE_SECONDS


def logs(inventory: str, limit: str | None, service: str | None, lines: int) -> int:
    context = Context(inventory, limit)
    _, found, failures = installed(context, service)

    def read(name: str) -> dict[str, str]:
        layout, names = found[name][0].layout, [one.name for one in found[name]]
        return context.remotes[name].call(services.logs, 2 * PROBE_SECONDS)(layout, names, lines)

    texts, lost = on_each(found, read)
    for name, by_service in texts.items():
        for service_name, text in by_service.items():
            print(f"==> {name}: {service_name} <==\n{printable(text).rstrip()}\n")
    return report(failures | lost)
