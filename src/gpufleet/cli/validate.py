"""validate."""

import shlex
import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from pathlib import Path

from rich.text import Text

from gpufleet.cli.commands import DEFAULT_INVENTORY
from gpufleet.cli.context import Context
from gpufleet.errors import UsageError
from gpufleet.report.findings import findings_document, findings_text
from gpufleet.report.gateways import urls_to_hand_out
from gpufleet.report.machines import junit, prometheus
from gpufleet.report.page import page
from gpufleet.report.terminal import as_json, show
from gpufleet.transport.snapshots import PROBE_SECONDS
from gpufleet.validation import run
from gpufleet.validation.engine import Validation
from gpufleet.validation.findings import Finding, all_well
from gpufleet.validation.registry import select_checks

# Of the burn-in that --deep runs for a check which --only names in full.
DEEP_MINUTES = 1
HOSTS_WITH_RATES = 3


def examine(
    context: Context, selected: set[str], deep: bool, timeout: float, minutes: float | None = None
) -> tuple[list[Finding], Validation]:
    """With `minutes`, after a burn-in."""
    with redirect_stdout(sys.stderr):  # what a site's check prints must not end up in a report
        if minutes is not None:
            from gpufleet.validation.load.burn_in import BurnIn  # which a plain validation need not import

            burning = BurnIn(context.fleet, context.remotes, context.checks, timeout)
            return burning.run(context.collective_groups, selected, minutes, deep=deep)
        return run.validate(
            context.fleet, context.remotes, context.checks, context.collective_groups, selected, deep, timeout
        )


def require_folder(output: str | None) -> None:
    if output and not Path(output).resolve().parent.is_dir():
        raise UsageError(f"cannot write {output}: its folder does not exist")


def show_findings(
    findings: list[Finding],
    ok: bool,
    validation: Validation,
    format: str,
    output: str | None,
    strict: bool = False,
    with_urls: bool = False,
    verbose: bool = False,
) -> None:
    # A burn-in is run for its rates, which are in its passes.
    is_small = len({one.host for one in findings}) <= HOSTS_WITH_RATES
    passes = [name for name, check in validation.checks.items() if verbose or (check.load and is_small)]
    urls = list(urls_to_hand_out(validation.plan if with_urls else {}))
    reports: dict[str, Callable[[], Iterable[Text]]] = {
        "text": lambda: [*urls * (not ok), *findings_text(findings, ok, passes), *urls * ok],
        "json": lambda: as_json(findings_document(findings, ok)),
        "junit": lambda: [Text(junit(findings, strict))],
        "prometheus": lambda: [Text(prometheus(findings, ok))],
        "html": lambda: [Text(page(findings, ok, validation))],
    }
    show(reports[format](), output)


def show_validation(
    context: Context,
    only: str | None = None,
    deep: bool = False,
    strict: bool = False,
    format: str = "text",
    output: str | None = None,
    timeout: float = PROBE_SECONDS,
    with_urls: bool = False,
    verbose: bool = False,
) -> int:
    selected = select_checks(context.checks, only)
    require_folder(output)
    named = {word.strip() for word in (only or "").split(",")}
    is_loaded = deep and any(context.checks[name].load for name in named & selected)
    findings, validation = examine(context, selected, deep, timeout, DEEP_MINUTES if is_loaded else None)
    ok = all_well(findings, strict)
    show_findings(findings, ok, validation, format, output, strict, with_urls, verbose)
    # As printed, such a fix would act on another fleet.
    if format == "text" and context.inventory != DEFAULT_INVENTORY and any("invoke " in one.fix for one in findings):
        print(f"Add --inventory {shlex.quote(context.inventory)} to the invoke commands in the fixes.", file=sys.stderr)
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
    verbose: bool = False,
) -> int:
    return show_validation(Context(inventory, limit), only, deep, strict, format, output, timeout, verbose=verbose)
