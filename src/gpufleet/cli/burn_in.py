"""burn-in."""

import sys

from gpufleet.cli.context import Context
from gpufleet.cli.validate import examine, require_folder, show_findings
from gpufleet.errors import UsageError
from gpufleet.validation.acceptance import reasons_against
from gpufleet.validation.load.burn_in import burn_in_checks
from gpufleet.validation.load.outcome import TESTS
from gpufleet.validation.registry import select_checks


def burn_in(
    inventory: str, limit: str | None, minutes: float, only: str | None, format: str, output: str | None, timeout: int
) -> int:
    context = Context(inventory, limit)
    selected = select_checks(context.checks, only) & burn_in_checks(context.checks)
    if not any(context.checks[name].load for name in selected):
        loads = ", ".join(name for name, check in context.checks.items() if check.load)
        raise UsageError(f"--only {only!r} names no check of the burn-in\n  fix: Name any of {loads}.")
    require_folder(output)
    findings, validation = examine(context, selected, False, timeout, minutes)
    of_gpus = [one for one in findings if one.check in TESTS and one.status != "skip"]
    # It must not say OK where it had GPUs to test, and tested none.
    idled = minutes and not of_gpus and any(one.check in TESTS and one.is_gap and one.fix for one in findings)
    ok = not reasons_against(findings) and not idled
    show_findings(findings, ok, validation, format, output)
    if not any(one.status != "skip" for one in findings if context.checks[one.check].load):
        print("gpufleet: no GPU and no link was put under load", file=sys.stderr)
    return int(not ok)
