"""plan and validate."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from gpufleet.cli.context import Context
from gpufleet.errors import UsageError
from gpufleet.probe.survey import PROBE_SECONDS
from gpufleet.report.findings import findings_document, findings_text
from gpufleet.report.plan import host_document, plan_text
from gpufleet.report.terminal import as_json, show
from gpufleet.validation import run
from gpufleet.validation.findings import all_well
from gpufleet.validation.registry import select_checks


def show_plan(context: Context, format: str = "text", timeout: float = PROBE_SECONDS) -> int:
    plans, failures = context.plan(timeout, with_sizes=True)
    hosts = {
        name: host_document(plans, name, context.hosts, failures.get(name), context.workspace) for name in context.hosts
    }
    show(as_json({"hosts": hosts}) if format == "json" else plan_text(hosts))
    return int(any(host["problems"] for host in hosts.values()))


def plan(inventory: str, limit: str | None, format: str, timeout: int) -> int:
    return show_plan(Context(inventory, limit), format, timeout)


def show_validation(
    context: Context,
    only: str | None = None,
    deep: bool = False,
    strict: bool = False,
    format: str = "text",
    output: str | None = None,
    timeout: float = PROBE_SECONDS,
) -> int:
    selected = select_checks(context.checks, only)
    if output and not Path(output).resolve().parent.is_dir():
        raise UsageError(f"cannot write {output}: its folder does not exist")
    with redirect_stdout(sys.stderr):
        findings = run.validate(context.fleet, context.remotes, context.checks, context.teams, selected, deep, timeout)
    ok = all_well(findings, strict)
    show(as_json(findings_document(findings, ok)) if format == "json" else findings_text(findings, ok), output)
    return int(not ok)


def validate(
    inventory: str,
    limit: str | None,
    only: str | None,
    deep: bool,
    strict: bool,
    format: str,
    output: str | None,
    timeout: int,
) -> int:
    return show_validation(Context(inventory, limit), only, deep, strict, format, output, timeout)
