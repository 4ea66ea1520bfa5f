"""Starting and stopping the services of the current release."""

from __future__ import annotations

import os
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Iterable

from ..core import history, records
from ..core.common import HostError, say
from ..core.disk import delete, read_text, write_text
from ..core.drafts import FULL
from ..core.layout import Layout
from ..core.lease import flocked
from ..core.prefix import owner
from ..core.supervisor import Supervisor
from ..probe.services import last_start, manager, observe

if TYPE_CHECKING:
    from ..protocol.releases import ServiceEntry


def _hand_over(work: Path, ids: tuple[int, int]) -> None:
    """Its old owner may have put links there, also hard ones to files of root's."""
    old = work.stat()
    for _, folders, files, descriptor in os.fwalk(work):
        for name in [*folders, *files]:
            with suppress(FileNotFoundError):
                entry = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=descriptor)
                status = os.fstat(entry)
                if status.st_uid == old.st_uid and not stat.S_ISLNK(status.st_mode):
                    os.chown(f"/proc/self/fd/{entry}", *ids)
                os.close(entry)
    os.chown(work, *ids)


def prepare(layout: Layout, service: ServiceEntry) -> None:
    """Make the folders that it needs. It may still be running."""
    layout.var.mkdir(exist_ok=True)
    layout.work(service["name"]).mkdir(mode=0o700, exist_ok=True)
    manager(layout, service["manager"]).prepare(service["name"])


def start(layout: Layout, service: ServiceEntry) -> None:
    """Once it is prepared, and its definition is in place. It needs no free disk."""
    work, ids = layout.work(service["name"]), owner(layout.user)
    if ids and work.stat().st_uid != ids[0]:
        _hand_over(work, ids)
    delete(layout.draining(service["name"]))
    began = time.time()
    manager(layout, service["manager"]).start(service["name"])
    try:
        history.note_start(layout, service["digest"], service["name"], began)
    except OSError as error:  # the old record at worst makes the next deploy restart it
        if error.errno not in FULL:
            raise


def outdate(layout: Layout, names: Iterable[str]) -> None:
    """Files that these services have loaded are about to be replaced, so the next switch must restart them."""
    for name in names:
        record = last_start(layout, name)
        if record.get("digest"):
            write_text(layout.started(name), records.STARTED.text({**record, "outdated": True}))


def restart(layout: Layout, names: list[str]) -> None:
    with flocked(layout):
        seen, released = observe(layout), history.services(layout)
        for name in set(names) - set(released):
            raise HostError(f"the current release cannot be read, or has no {name}", "Run `invoke repair`, or deploy.")
        for name, service in released.items():
            if name in names:
                say(f"restarting {name}")
                prepare(layout, service)
                definition = manager(layout, service["manager"]).definition(name)
                if read_text(definition) != service["definition"]:
                    write_text(definition, service["definition"], spares=layout.spares)
                if name in seen:
                    manager(layout, seen[name]["manager"]).stop(name)
                start(layout, service)


def stop_all(layout: Layout) -> None:
    order = list(history.services(layout))
    seen = observe(layout)
    # In reverse, so that workers can still tell their controller that they are leaving.
    for name in sorted(seen, key=lambda name: -order.index(name) if name in order else 1):
        say(f"stopping {name}")
        manager(layout, seen[name]["manager"]).stop(name)
    Supervisor(layout).quit_if_idle()
