"""Starting, reloading and stopping the services of the current release."""

from __future__ import annotations

import os
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Iterable, Mapping

from ..core import audit, history, records
from ..core.common import run, say
from ..core.disk import delete, write_text
from ..core.drafts import FULL
from ..core.layout import Layout
from ..core.lease import flocked
from ..core.prefix import owner
from ..core.supervisor import Supervisor
from ..probe.services import last_start, manager, observe

if TYPE_CHECKING:
    from ..protocol.releases import ServiceEntry

RELOAD_SECONDS = 60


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
    _note(layout, service, began)


def keep_down(layout: Layout, name: str, manager_name: str) -> None:
    """Stop it, so that it stays down after a reboot too."""
    holder = manager(layout, manager_name)
    holder.stop(name)
    holder.disable(name)


def run_as(user: str, command: list[str], seconds: float, label: str, env: Mapping[str, str] | None = None) -> None:
    """Run a service's own command as the services' user."""
    ids = owner(user)
    as_user = bool(ids and ids[0])  # a service of root's could not be signalled by nobody
    run(command, seconds, label=label, env=env or {"LANG": "C.UTF-8"}, found=as_user, user=user)


def forget_loaded(layout: Layout, name: str) -> None:
    """Before its secrets change: from here on, a rerun reloads it even if nothing else differs."""
    write_text(
        layout.started(name), records.STARTED.text({**last_start(layout, name), "loaded": ""}), spares=layout.spares
    )


def reload(layout: Layout, service: ServiceEntry, pid: int) -> None:
    """Make a running service read its reloadable files, once they are in place."""
    name, env = service["name"], {**service["env"], "MAINPID": str(pid)}
    run_as(layout.user, service["reload"]["command"], RELOAD_SECONDS, f"reloading {name}", env)
    _note(layout, service, last_start(layout, name)["time"])


def _note(layout: Layout, service: ServiceEntry, began: float) -> None:
    try:
        history.note_start(layout, service, began)
    except OSError as error:  # the old record at worst makes the next deploy restart it
        if error.errno not in FULL:
            raise


def outdate(layout: Layout, names: Iterable[str]) -> None:
    """Files that these services have loaded are about to be replaced, so the next switch must restart them."""
    for name in names:
        record = last_start(layout, name)
        if record.get("digest"):
            write_text(layout.started(name), records.STARTED.text({**record, "outdated": True}))


def down(layout: Layout) -> None:
    with flocked(layout), audit.recorded(layout, "stop all services"):
        stop_all(layout)


def stop_all(layout: Layout) -> None:
    order = list(history.services(layout))
    seen = observe(layout)
    # In reverse, so that workers can still tell their controller that they are leaving.
    for name in sorted(seen, key=lambda name: -order.index(name) if name in order else 1):
        say(f"stopping {name}")
        manager(layout, seen[name]["manager"]).stop(name)
    Supervisor(layout).quit_if_idle()
