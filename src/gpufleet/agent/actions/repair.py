"""Repairing gpufleet's records on a host."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ..core import audit, history, records
from ..core.common import say
from ..core.disk import delete, write_text
from ..core.layout import Layout
from ..core.lease import flocked
from ..core.prefix import restored_marker
from ..probe.state import faults

if TYPE_CHECKING:
    from ..protocol.readings import RecordFault

FIXED = ("marker", "history", "start", "replicas", "withdrawals", "previous release")


def fix_records(layout: Layout) -> None:
    """What the host can work out by itself. The deploy's other steps write the release, stack and firewall anew."""
    with flocked(layout):
        for fault in (fault for fault in list(faults(layout)) if fault["part"] in FIXED):
            with audit.recorded(layout, "fix a record", [fault["message"]]):
                _fix(layout, fault)


def _fix(layout: Layout, fault: RecordFault) -> None:
    part, path = fault["part"], Path(fault["path"])
    say(f"fixing: {fault['message']}")
    delete(path)
    if part == "marker":
        write_text(path, records.MARKER.text(restored_marker(layout)))
    elif part == "history":
        history.write(layout, history.read(layout))
    elif part == "start":
        history.note_start(layout, history.services(layout)[path.stem])
    elif part == "previous release":
        say("there is no previous release to go back to now")
        history.write(layout, {**history.read(layout), "good": layout.current.resolve().name, "previous": None})
