"""plan."""

from gpufleet.cli.context import Context
from gpufleet.report.plan import host_document, plan_text
from gpufleet.report.terminal import as_json, show
from gpufleet.transport.snapshots import PROBE_SECONDS


def show_plan(context: Context, format: str = "text", timeout: float = PROBE_SECONDS) -> int:
    plans, failures = context.plan(timeout, with_sizes=True)
    hosts = {
        name: host_document(plans, name, context.hosts, failures.get(name), context.workspace) for name in context.hosts
    }
    show(as_json({"hosts": hosts}) if format == "json" else plan_text(hosts))
    return int(any(host["problems"] for host in hosts.values()))


def plan(inventory: str, limit: str | None, format: str, timeout: int) -> int:
    return show_plan(Context(inventory, limit), format, timeout)
