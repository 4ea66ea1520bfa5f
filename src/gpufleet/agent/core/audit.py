"""Who changed what on this host. The host writes it, since a step may end without the control machine.

It is one JSON record a line. A change has a line at its start and another at its end, so a killed one shows too.
"""

from __future__ import annotations

import json
import os
import time
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Iterable, Iterator, cast

from . import lease, records
from .common import HostError, mask_credentials
from .disk import text_or_empty, write_text
from .layout import Layout

if TYPE_CHECKING:
    from ..protocol.releases import Change

# The older half goes when the file is larger.
LIMIT = 1 << 20
LONGEST_TEXT = 500
MOST_DETAILS = 40


def _append(layout: Layout, change: Change) -> None:
    """A full disk must not stop a change, which may be the way back."""
    change["details"] = [one[:LONGEST_TEXT] for one in change["details"][:MOST_DETAILS]]
    with suppress(OSError, HostError):
        if layout.changes.exists() and layout.changes.stat().st_size > LIMIT:
            write_text(layout.changes, text_or_empty(layout.changes)[-LIMIT // 2 :].partition("\n")[2], 0o600)
        layout.changes.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(layout.changes, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "w") as file:
            # The line break comes first, and so ends a line that a crash has cut short.
            file.write("\n" + json.dumps({**change, "format": records.CHANGE.format}))


@contextmanager
def recorded(layout: Layout, what: str, details: Iterable[str] = ()) -> Iterator[None]:
    """Record the change that the block makes. Call it with the prefix locked."""
    change: Change = {
        "id": os.urandom(6).hex(),
        "time": time.time(),
        "who": lease.caller.get("user", "unknown"),
        "command": lease.caller.get("command", "unknown"),
        "what": what,
        "details": list(details),
        "result": "unfinished",
        "error": None,
    }
    _append(layout, change)
    try:
        yield
    except Exception as error:
        message = error.message if isinstance(error, HostError) else f"{type(error).__name__}: {error}"
        change.update({"result": "failed", "error": mask_credentials(message.partition("\n")[0])[:LONGEST_TEXT]})
        _append(layout, change)
        raise
    change["result"] = "ok"
    _append(layout, change)


def note(layout: Layout, what: str) -> None:
    """Record a change that was made outside the prefix."""
    if layout.marker.exists():
        with recorded(layout, what):
            pass


def read(layout: Layout, count: int) -> list[Change]:
    """The latest, oldest first. Damaged lines are passed over."""
    found: dict[str, Change] = {}
    for line in text_or_empty(layout.changes).splitlines():
        with suppress(ValueError, RecursionError):
            change = json.loads(line)
            if records.fits(change, records.CHANGE.shape):
                found[change["id"]] = cast("Change", change)
    return list(found.values())[-count:]
