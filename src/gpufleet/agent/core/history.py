"""Which releases a host has, and which of them proved healthy."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING

from . import records
from .disk import write_text
from .drift import reloadable_digest
from .layout import HEALTH, RELEASE, Layout

if TYPE_CHECKING:
    from ..protocol.releases import Health, History, Release, ServiceEntry, ServiceHealth, Started, TrialCall

START_SECONDS = 600


def _current(layout: Layout) -> str | None:
    return layout.current.resolve().name if layout.current.is_symlink() else None


def read(layout: Layout) -> History:
    return records.read(layout.history, records.HISTORY) or {"good": _current(layout), "previous": None, "deploy": None}


def write(layout: Layout, history: History) -> None:
    if records.read(layout.history, records.HISTORY) != history:
        write_text(layout.history, records.HISTORY.text(history), spares=layout.spares)


def release(layout: Layout, name: str | None) -> Release | None:
    return records.read(layout.releases / name / RELEASE, records.RELEASE) if name else None


def services(layout: Layout, name: str | None = None) -> dict[str, ServiceEntry]:
    """Those of a release: by default, the current one."""
    found = release(layout, name or _current(layout))
    return {service["name"]: service for service in found["services"]} if found else {}


def is_gateway(service: ServiceEntry) -> bool:
    return "reload" in service and "update" in service["reload"]


def stacks_of(release: Release) -> list[str]:
    """The ids of all the stacks that it needs."""
    return release.get("stacks") or ([release["stack"]] if release["stack"] else [])


def note_start(layout: Layout, service: ServiceEntry, began: float | None = None) -> None:
    """Record the settings that the service now runs with."""
    record: Started = {"digest": service["digest"], "time": began or time.time()}
    if loaded := reloadable_digest(service):
        record["loaded"] = loaded
    write_text(layout.started(service["name"]), records.STARTED.text(record), spares=layout.spares)


def serving(layout: Layout, name: str | None) -> Release | None:
    """That release, if it has services to go back to."""
    found = release(layout, name)
    return found if found and found["services"] else None


def health_of(folder: Path) -> Health:
    """How each service of the release in that folder is tried and drained."""
    record = records.read(folder / HEALTH, records.HEALTH)
    return record["services"] if record else {}


def health_or_default(layout: Layout, release: Release) -> Health:
    """A release without a health record counts as up once each of its services listens."""

    def listening(name: str) -> ServiceHealth:
        trial: TrialCall = {"action": "web.listening", "arguments": {"work": str(layout.work(name))}, "timeout": 10}
        return {"ready": {"0": trial}, "start_timeout": START_SECONDS, "retry_line": None}

    recorded = health_of(layout.releases / release["id"])
    return recorded or {service["name"]: listening(service["name"]) for service in release["services"]}


def kept(layout: Layout) -> list[Path]:
    history = read(layout)
    names = dict.fromkeys([_current(layout), history["good"], history["previous"]])
    return [layout.releases / name for name in names if name]
