"""Findings as text and as JSON."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from rich.text import Text

from gpufleet.fleet.ranges import host_ranges
from gpufleet.report.entries import FAULTS, ORDER, merged, tally
from gpufleet.report.terminal import hanging
from gpufleet.validation.findings import Finding, Status

STYLES = {"fail": "bold red", "unknown": "magenta", "warn": "yellow", "pass": "green", "skip": "dim"}
HOST_COLUMN = 28

Row = tuple[list[str], Status, str]


def findings_document(findings: list[Finding], ok: bool) -> dict[str, Any]:
    return {"ok": ok, "findings": [finding.to_json() for finding in findings]}


def _skips(by_host: dict[str, list[Finding]]) -> Iterator[Row]:
    """Only those that hide something: waivers, what rests on a failure, and hosts on which nothing ran."""
    hosts: dict[str, list[str]] = defaultdict(list)
    for host, found in by_host.items():
        idle = all(finding.status == "skip" for finding in found)
        skipped: dict[str, dict[str, None]] = defaultdict(dict)
        for finding in (finding for finding in found if finding.cause or finding.is_gap or idle):
            own_fault = finding.cause and finding.cause.host == host
            skipped[finding.message.removesuffix(f" of {host}") if own_fault else finding.message][finding.check] = None
        gaps = {finding.message for finding in found if finding.is_gap}
        for reason, checks in skipped.items():
            named = ", ".join(checks) if len(checks) < 5 or reason in gaps else f"{len(checks)} checks"
            hosts[f"{named}: {reason}"].append(host)
    return ((names, "skip", text) for text, names in hosts.items())


def _rows(findings: list[Finding], passes: Collection[str]) -> Iterator[Row]:
    """The worst come last, where the screen ends."""
    by_host: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        by_host[finding.host].append(finding)
    yield from _skips(by_host)
    well = [
        host
        for host, found in by_host.items()
        if {one.status for one in found} - {"skip"} == {"pass"} and not any(one.cause for one in found)
    ]
    if well:
        yield well, "pass", "every check that applies"
    entries = merged(one for one in findings if one.status in FAULTS or (one.status == "pass" and one.check in passes))
    width = max((len(entry.finding.check) for entry in entries), default=0)
    for entry in sorted(entries, key=lambda entry: -ORDER.index(entry.finding.status)):
        finding = entry.finding
        text = f"{finding.check:{width}}  {finding.message}" + (finding.fix and f"\nfix: {finding.fix}")
        yield entry.hosts, finding.status, text


def findings_text(findings: list[Finding], ok: bool, passes: Collection[str] = ()) -> Iterator[Text]:
    """`passes` has the checks whose passes are listed. The others' are counted."""
    rows = [(host_ranges(hosts), len(hosts), status, text) for hosts, status, text in _rows(findings, passes)]
    labels = [names if len(names) <= HOST_COLUMN or count == 1 else f"{count} hosts" for names, count, *_ in rows]
    width = max(map(len, labels), default=0)
    for label, (names, _, status, text) in zip(labels, rows, strict=True):
        listed = f"\nhosts: {names}" if label != names and status != "pass" else ""
        yield Text.assemble(
            f"{label:{width}}  ", (f"{status.upper():7}", STYLES[status]), "  ", hanging(text + listed, width + 11)
        )
    yield Text(f"\n{'OK' if ok else 'FAILED'}: {tally(findings)}", style="bold green" if ok else "bold red")
