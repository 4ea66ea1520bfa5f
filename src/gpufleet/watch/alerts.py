"""Events as alerts: one for all hosts on which the same thing has happened."""

import html
import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from gpufleet.fleet.ranges import host_ranges
from gpufleet.report.entries import ORDER, merged
from gpufleet.validation.findings import Finding, Status
from gpufleet.watch.changes import Event, Kind
from gpufleet.watch.rounds import Result

Alert = dict[str, Any]
# Slack cuts a message at 4,000 characters.
LONGEST_TEXT = 3500
ENTRIES_SHOWN = 8
FINDINGS_SENT = 50
# What healing does is of interest beside these.
HEALED = ("gpu.health", "gpu.count")


def _lines(
    kind: Kind, status: Status, check: str, results: list[Result], notes: Mapping[str, list[str]]
) -> Iterator[str]:
    hosts = list(dict.fromkeys(one.host for one in results if one.host))
    word = {"appeared": status, "changed": f"now {status}"}.get(kind, kind).upper()
    where = f" on {len(hosts)} hosts" if len(hosts) > ENTRIES_SHOWN else f" on {host_ranges(hosts)}" * bool(hosts)
    yield f"{word} {check}{where}"
    entries = merged(Finding(status, one.message, one.fix, one.host or "the watch", check) for one in results)
    for entry in entries[:ENTRIES_SHOWN]:
        yield f"{host_ranges(entry.hosts)}: " * (len(hosts) > 1) + entry.finding.message
        if entry.finding.fix:
            yield f"fix: {entry.finding.fix}"
    if entries[ENTRIES_SHOWN:]:
        yield f"and {len(entries[ENTRIES_SHOWN:])} more: see `invoke validate`"
    noted = defaultdict(list)
    for host in hosts if check in HEALED or any(one.service for one in results) else ():
        for note in notes.get(host, []):
            noted[note].append(host)
    yield from (f"healing on {host_ranges(names)}: {note}" for note, names in list(noted.items())[:ENTRIES_SHOWN])


def alerts_of(events: list[Event], notes: Mapping[str, list[str]], now: float) -> list[Alert]:
    """The worst come first."""
    alike: dict[tuple[Kind, Status, str], list[Result]] = defaultdict(list)
    for kind, result in sorted(events, key=lambda one: (one.kind == "cleared", ORDER.index(one.result.status))):
        alike[kind, result.status, result.check].append(result)
    return [
        {
            # Unescaped, a host's text could hold a link, or call a whole channel.
            "text": html.escape("\n".join(_lines(*key, results, notes))[:LONGEST_TEXT], quote=False),
            "format": 1,
            "id": secrets.token_hex(8),
            "time": datetime.fromtimestamp(now, UTC).isoformat(timespec="seconds"),
            **dict(zip(("event", "status", "check"), key, strict=True)),
            "hosts": list(dict.fromkeys(one.host for one in results if one.host)),
            "findings": [
                one.model_dump(include={"host", "service", "message", "fix"}) for one in results[:FINDINGS_SENT]
            ],
        }
        for key, results in alike.items()
    ]


def as_text(alert: Alert) -> str:
    return html.unescape(alert["text"])
