"""plan."""

from collections.abc import Iterator
from pathlib import Path

from rich.text import Text

from gpufleet.cli.context import Context
from gpufleet.cli.deploy_file import DEPLOY, own_operations
from gpufleet.report.plan import host_document, plan_text
from gpufleet.report.terminal import as_json, hanging, show
from gpufleet.transport.snapshots import PROBE_SECONDS

OPERATIONS_NAMED = 6


def _unshown(operations: list[str], inventory: str) -> Iterator[Text]:
    if operations:
        named = ", ".join(operations[:OPERATIONS_NAMED]) + ", ..." * bool(operations[OPERATIONS_NAMED:])
        note = f"{DEPLOY} also has operations of your own, which this plan does not show: {named}"
        fix = f"To see what they would change: pyinfra {inventory} {DEPLOY} --dry --diff"
        yield Text.assemble(("note:", "yellow"), " ", hanging(f"{note}\n{fix}", 2))


def show_plan(
    context: Context, format: str = "text", timeout: float = PROBE_SECONDS, diff: bool = False, strict: bool = False
) -> int:
    plans, failures = context.plan(timeout, with_sizes=True)
    hosts = {
        name: host_document(plans, name, context.hosts, failures.get(name), context.fleet, diff)
        for name in context.hosts
    }
    operations = own_operations(Path(DEPLOY))
    if format == "json":
        show(as_json({"hosts": hosts, "own_operations": operations}))
    else:
        show([*plan_text(hosts), *_unshown(operations, context.inventory)])
    return int(any(host["problems"] or (strict and host["warnings"]) for host in hosts.values()))


def plan(inventory: str, limit: str | None, format: str, timeout: int, diff: bool = False, strict: bool = False) -> int:
    return show_plan(Context(inventory, limit), format, timeout, diff, strict)
