"""Findings as JUnit XML and as Prometheus text. Both have one result for each host and check: its worst."""

import time
from collections import Counter, defaultdict
from xml.etree import ElementTree

from gpufleet.report.entries import ORDER
from gpufleet.text import printable
from gpufleet.validation.findings import Finding, all_well


def by_host_and_check(findings: list[Finding]) -> dict[str, dict[str, list[Finding]]]:
    """The worst finding of each comes first."""
    found: dict[str, dict[str, list[Finding]]] = defaultdict(lambda: defaultdict(list))
    for finding in findings:
        found[finding.host][finding.check].append(finding)
    for cell in (cell for checks in found.values() for cell in checks.values()):
        cell.sort(key=lambda finding: ORDER.index(finding.status))
    return found


def described(findings: list[Finding]) -> str:
    return printable("\n".join(f"{one.status}: {one.message}" + (one.fix and f"\nfix: {one.fix}") for one in findings))


def junit(findings: list[Finding], strict: bool) -> str:
    """A test fails just where the exit status does. What was not measured is skipped, since it must not pass."""
    root = ElementTree.Element("testsuites", name="gpufleet")
    for host, checks in by_host_and_check(findings).items():
        suite = ElementTree.SubElement(root, "testsuite", name=printable(host))
        for check, found in checks.items():
            case = ElementTree.SubElement(suite, "testcase", classname=printable(host), name=printable(check))
            message = printable(found[0].message).partition("\n")[0]
            if not all_well(found, strict):
                ElementTree.SubElement(case, "failure", message=message, type=found[0].status).text = described(found)
            elif found[0].status in ("unknown", "skip"):
                ElementTree.SubElement(case, "skipped", message=f"{found[0].status}: {message}")
            ElementTree.SubElement(case, "system-out").text = described(found)
    for element in [root, *root]:
        counts = Counter(one.tag for one in element.iter())
        element.attrib.update(
            tests=str(counts["testcase"]), failures=str(counts["failure"]), errors="0", skipped=str(counts["skipped"])
        )
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, encoding="unicode")


def label(text: str) -> str:
    return '"' + printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def gauge(name: str, meaning: str, samples: list[str]) -> list[str]:
    return [
        f"# HELP gpufleet_{name} {meaning}",
        f"# TYPE gpufleet_{name} gauge",
        *(f"gpufleet_{name}{one}" for one in samples),
    ]


def _measurements(findings: list[Finding]) -> list[str]:
    """One sample a series: with two, node_exporter would refuse the whole file."""
    series: dict[str, float] = {}
    for finding in findings:
        for one in finding.measurements:
            own = {"host": finding.host, "check": finding.check, "name": one.name, "unit": one.unit}
            labels = [*own.items(), *sorted(pair for pair in one.labels.items() if pair[1])]
            series.setdefault(",".join(f"{name}={label(text)}" for name, text in labels), one.value)
    return [f"{{{labels}}} {value}" for labels, value in series.items()]


def prometheus(findings: list[Finding], ok: bool) -> str:
    """Messages are left out: as labels, each new wording would be a new series."""
    statuses = [
        f'{{host={label(host)},check={label(check)},status="{found[0].status}"}} 1'
        for host, checks in by_host_and_check(findings).items()
        for check, found in checks.items()
    ]
    counts = Counter(finding.status for finding in findings)
    lines = [
        *gauge("check_status", "1, under the worst status that a check gave on a host.", statuses),
        *gauge("measurement", "A number that a check found.", _measurements(findings)),
        *gauge("findings", "The number of findings.", [f'{{status="{status}"}} {counts[status]}' for status in ORDER]),
        *gauge("ok", "1 if the validation exited with status 0.", [f" {int(ok)}"]),
        *gauge("validated_timestamp_seconds", "When the validation ended.", [f" {int(time.time())}"]),
    ]
    return "\n".join(lines)
