"""repair: list the safe fixes, and apply them."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping

from rich.text import Text

from gpufleet.agent.actions import build_locks, stack
from gpufleet.agent.actions.repair import fix_records
from gpufleet.agent.core import audit
from gpufleet.agent.core.common import HostError
from gpufleet.cli.context import Context, report
from gpufleet.cli.deploy import run_deploy
from gpufleet.cli.rolling import restarts, roll
from gpufleet.cli.validate import examine, show_validation
from gpufleet.plan.model import Plan
from gpufleet.plan.spans import with_partners
from gpufleet.report.terminal import hanging, show
from gpufleet.resources import BUNDLED
from gpufleet.stacks.wheels import KeptWheels
from gpufleet.text import printable
from gpufleet.transport import leases
from gpufleet.transport.remote import on_each
from gpufleet.validation.findings import Finding
from gpufleet.validation.repairs import HostRepairs, plan_repairs

STEP_SECONDS = 120


def _listing(repairs: dict[str, HostRepairs], yes: bool) -> Iterator[Text]:
    for name, host in repairs.items():
        if host.steps or host.left or host.doubts:
            yield Text(name, style="bold")
        yield from (Text(f"  {'will' if yes else 'would'} {hanging(step, 4)}", style="cyan") for step in host.steps)
        for finding in [*host.left, *host.doubts]:
            why = f"\nnot repaired: {host.withheld}" if finding.repair and host.withheld else ""
            yield Text.assemble(
                "  ", ("left", "red"), " ", hanging(f"{finding.check}: {finding.message}{why}\nfix: {finding.fix}", 4)
            )
    if not any(host.steps for host in repairs.values()):
        yield Text(
            "No fix is safe to apply."
            if any(host.left or host.doubts for host in repairs.values())
            else "Nothing has failed."
        )
    elif not yes:
        yield Text("Nothing was changed. Add --yes to apply this.")


def _prepare(context: Context, host: HostRepairs) -> None:
    name, snapshot = host.plan.host.name, host.plan.snapshot
    if snapshot and (host.deploying or host.restarts or host.records):
        leases.hold(context.remotes[name], snapshot)
    if snapshot and host.records:
        context.remotes[name].run(fix_records, STEP_SECONDS)(layout=snapshot.layout)
    for path in host.build_locks:
        if context.remotes[name].call(build_locks.remove_if_stale, STEP_SECONDS)(path=path):
            print(
                printable(f"{name}: removed {path}. Any program of your own that waited for it needs a restart."),
                file=sys.stderr,
            )
            if snapshot and snapshot.installed:
                context.remotes[name].call(audit.note, STEP_SECONDS)(snapshot.layout, f"remove the stale lock {path}")
    for planned, with_ops in host.rebuilds.items():
        installed, wheel = host.plan.installed(planned), planned.wheel if with_ops else None
        if snapshot and installed:
            context.remotes[name].call(stack.invalidate, STEP_SECONDS)(snapshot.layout, installed.id, wheel)
        if wheel:
            KeptWheels(context.workspace).invalidate(wheel)


def apply_repairs(context: Context, plan: Plan, repairs: Mapping[str, HostRepairs]) -> tuple[int, dict[str, HostError]]:
    """Return the exit status of the deploy that restores files, and the failures by host."""
    prepared, failures = on_each(repairs, lambda name: _prepare(context, repairs[name]))
    deploying = with_partners(plan, [name for name in prepared if repairs[name].deploying])
    # The built-in deploy, since a workspace's own may do more than repair.
    status = run_deploy(context, BUNDLED / "deploys/serve.py", deploying) if deploying else 0
    if status and len(deploying) == 1:
        failures[deploying[0]] = HostError(
            "its files were not restored", f"See why: invoke history --limit {deploying[0]}"
        )
    wedged = {name: repairs[name].restarts for name in prepared if repairs[name].restarts}
    return status, failures | roll(context, plan, restarts(context, plan, wedged), one_change=False)


def repair(inventory: str, limit: str | None, yes: bool, deep: bool, timeout: int) -> int:
    context = Context(inventory, limit)
    findings, validation = examine(context, set(context.checks), deep, timeout)
    by_host: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        by_host[finding.host].append(finding)
    repairs = {name: plan_repairs(name, found, validation) for name, found in by_host.items()}
    show(_listing(repairs, yes))
    due = [name for name, host in repairs.items() if host.steps]
    if not yes or not due:
        return int(any(host.steps or host.left for host in repairs.values()))

    status, failures = apply_repairs(context, validation.plan, {name: repairs[name] for name in due})
    status = max(report(failures), status)
    print(flush=True)
    return show_validation(context, deep=deep, timeout=timeout) or status
