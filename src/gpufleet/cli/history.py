"""history."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, TypeAdapter, ValidationError
from rich.text import Text

from gpufleet.agent.core import audit
from gpufleet.agent.core.common import HostError
from gpufleet.cli.context import Context, report
from gpufleet.diagnosis.quoting import mask
from gpufleet.report.terminal import as_json, columns, hanging, show
from gpufleet.transport.remote import on_each
from gpufleet.transport.snapshots import collect_snapshots

STYLES = {"ok": "green", "failed": "bold red", "unfinished": "yellow"}


class Change(BaseModel):
    time: datetime
    who: str
    command: str
    what: str
    details: list[str]
    result: Literal["ok", "failed", "unfinished"]
    error: str | None


def _as_json(host: str, change: Change) -> dict[str, Any]:
    masked = {"details": list(map(mask, change.details)), "error": change.error and mask(change.error)}
    return {"host": host, **change.model_dump(), **masked, "time": change.time.isoformat(timespec="seconds")}


def _text(changes: list[dict[str, Any]]) -> Iterator[Text]:
    if not changes:
        yield Text("No change is recorded on these hosts.")
        return
    rows = [
        [f"{datetime.fromisoformat(one['time']).astimezone(UTC):%Y-%m-%d %H:%M:%S}"]
        + [one[key] for key in ("host", "who", "command", "result", "what")]
        for one in changes
    ]
    head, *lines = columns([["TIME (UTC)", "HOST", "WHO", "COMMAND", "RESULT", "WHAT"], *rows])
    yield head
    for line, one in zip(lines, changes, strict=True):
        line.highlight_words([f"  {one['result']}  "], STYLES[one["result"]])
        yield line
        yield from (Text(f"    {hanging(detail, 4)}", style="dim") for detail in one["details"])
        if one["error"]:
            yield Text(f"    error: {hanging(one['error'], 4)}", style="red")


def history(inventory: str, limit: str | None, lines: int, format: str, timeout: int) -> int:
    context = Context(inventory, limit)
    managed = [name for name in context.hosts if context.fleet.hosts[name].settings.managed]
    snapshots, failures = collect_snapshots(context.fleet, context.remotes, managed, timeout, in_maintenance=True)

    def read(name: str) -> list[Change]:
        snapshot = snapshots[name]
        if snapshot.state.refusal:
            raise HostError(*snapshot.state.refusal)
        try:
            found = context.remotes[name].call(audit.read, timeout)(snapshot.layout, lines)
            return TypeAdapter(list[Change]).validate_python(found)
        except ValidationError:
            raise HostError("its record of changes is damaged", f"Delete {snapshot.layout.changes} there.") from None

    found, unread = on_each(snapshots, read)
    failures |= unread
    latest = sorted(((name, one) for name, own in found.items() for one in own), key=lambda pair: pair[1].time)
    changes = [_as_json(*pair) for pair in latest[-lines:]]
    errors = {name: failure.message for name, failure in failures.items()}
    show(as_json({"changes": changes, "unread": errors}) if format == "json" else _text(changes))
    report(failures)
    return int(any(not context.fleet.hosts[name].settings.maintenance for name in failures))  # it may be switched off
