"""Findings, grouped by host with the faults first."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, get_args

from rich.text import Text

from gpufleet.report.terminal import hanging
from gpufleet.validation.findings import Finding, Status

ORDER: tuple[Status, ...] = get_args(Status)
STYLES = {"fail": "bold red", "unknown": "magenta", "warn": "yellow", "pass": "green", "skip": "dim"}
# In a larger fleet the passes would push the faults off the screen.
HOSTS_SHOWN_IN_FULL = 3


def findings_document(findings: list[Finding], ok: bool) -> dict[str, Any]:
    return {"ok": ok, "findings": [finding.to_json() for finding in findings]}


def _tally(findings: list[Finding]) -> str:
    counts = Counter(finding.status for finding in findings)
    return ", ".join(f"{counts[status]} {status}" for status in ORDER if counts[status])


def findings_text(findings: list[Finding], ok: bool) -> Iterator[Text]:
    by_host: dict[str, list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: ORDER.index(finding.status)):
        by_host[finding.host].append(finding)
    in_full = len(by_host) <= HOSTS_SHOWN_IN_FULL
    shown = ORDER[:4] if in_full else ORDER[:3]
    host_width = max(map(len, by_host), default=0)
    check_width = max((len(finding.check) for finding in findings if finding.status in shown), default=0)

    def line(host: str, status: Status, rest: str) -> Text:
        label = (f"{status.upper():7}", STYLES[status])
        return Text.assemble(f"{host:{host_width}}  ", label, "  ", hanging(rest, host_width + 11))

    for host, found in by_host.items():
        for finding in (finding for finding in found if finding.status in shown):
            fix = f"\nfix: {finding.fix}" if finding.fix else ""
            yield line(host, finding.status, f"{finding.check:{check_width}}  {finding.message}{fix}")
        if not in_full and (passed := sum(finding.status == "pass" for finding in found)):
            yield line(host, "pass", f"{passed} findings")
        skipped: dict[str, dict[str, None]] = defaultdict(dict)
        for finding in (finding for finding in found if finding.status == "skip"):
            if finding.cause or found[0].status == "skip":
                skipped[finding.message][finding.check] = None
        for reason, checks in skipped.items():
            yield line(host, "skip", f"{', '.join(checks) if len(checks) < 5 else f'{len(checks)} checks'}: {reason}")
        if in_full:
            yield Text()
    yield Text(f"{'OK' if ok else 'FAILED'}: {_tally(findings)}", style="bold green" if ok else "bold red")
