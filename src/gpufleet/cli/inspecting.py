"""plan and validate."""

import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from pathlib import Path

from rich.text import Text

from gpufleet.cli.context import Context
from gpufleet.errors import UsageError
from gpufleet.probe.survey import PROBE_SECONDS
from gpufleet.report.findings import findings_document, findings_text
from gpufleet.report.machines import junit, prometheus
from gpufleet.report.page import page
from gpufleet.report.plan import host_document, plan_text
from gpufleet.report.terminal import as_json, show
from gpufleet.validation import run
from gpufleet.validation.engine import Validation
from gpufleet.validation.findings import Finding, all_well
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


def examine(context: Context, selected: set[str], deep: bool, timeout: float) -> tuple[list[Finding], Validation]:
    with redirect_stdout(sys.stderr):  # what a site's check prints must not end up in a report
        return run.validate(context.fleet, context.remotes, context.checks, context.teams, selected, deep, timeout)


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
    findings, validation = examine(context, selected, deep, timeout)
    ok = all_well(findings, strict)
    reports: dict[str, Callable[[], Iterable[Text]]] = {
        "text": lambda: findings_text(findings, ok),
        "json": lambda: as_json(findings_document(findings, ok)),
        "junit": lambda: [Text(junit(findings, strict))],
        "prometheus": lambda: [Text(prometheus(findings, ok))],
        "html": lambda: [Text(page(findings, ok, validation))],
    }
    show(reports[format](), output)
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
