"""Adding and deleting the services' user, whom several prefixes may share."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..core import processes, records, systemd, trust, users
from ..core.common import HostError, run, say
from ..core.disk import delete, digest_of, read_text, write_text
from ..core.layout import UNITS, Layout

if TYPE_CHECKING:
    from ..protocol.stacks import Marker

# USER/ID links to each prefix whose services run as that user.
REGISTRY = Path("/var/lib/gpufleet/users")
GPU_CONTROL = Path("/dev/nvidiactl")


def _link(layout: Layout, user: str) -> Path:
    return REGISTRY / user / digest_of(str(layout.prefix))


def _note_as_added(layout: Layout, marker: Marker, user: str) -> None:
    write_text(layout.marker, records.MARKER.text({"created_users": sorted({*marker["created_users"], user})}))


def _admit_to_gpus(user: str) -> None:
    """Under NVreg_DeviceFileMode=0660, as on SUSE, only a group may open the GPUs."""
    entry = users.named(user)
    if entry and GPU_CONTROL.exists():
        node = GPU_CONTROL.stat()
        if node.st_gid and node.st_mode & 0o066 == 0o060 and node.st_gid not in os.getgrouplist(user, entry.gid):
            run(["usermod", "--append", "--groups", str(node.st_gid), user], 60, doing=f"letting {user} use the GPUs")


def provide(layout: Layout, marker: Marker) -> None:
    entry = users.named(layout.user)
    if os.geteuid() != 0 or (entry and entry.uid == 0):
        return
    if entry is None:
        _note_as_added(layout, marker, layout.user)
        options = ["--system", "--user-group", "--no-create-home", "--shell", "/usr/sbin/nologin"]
        run(["useradd", *options, "--home-dir", layout.var, layout.user], 60, doing=f"adding user {layout.user}")
    if entry is None or layout.user in marker["created_users"]:  # the groups of a site's own user are the site's
        _admit_to_gpus(layout.user)
    with suppress(OSError):  # it is there, or /var is read-only; the units and processes tell most of it too
        _link(layout, layout.user).parent.mkdir(parents=True, exist_ok=True)
        _link(layout, layout.user).symlink_to(layout.prefix)


def _other_prefixes(layout: Layout, user: str) -> list[Layout]:
    prefixes = {os.readlink(link) for link in (REGISTRY / user).glob("*")}
    for name, prefix in systemd.of_other_prefixes(layout).items():
        if re.search(rf"(?m)^User={re.escape(user)}$", read_text(UNITS / systemd.unit_name(name)) or ""):
            prefixes.add(prefix)
    others = [Layout(prefix, user) for prefix in sorted(prefixes - {str(layout.prefix)})]
    return [other for other in others if other.marker.exists()]


def release(layout: Layout, added: list[str]) -> None:
    """Delete the users that this prefix added. One that another prefix needs becomes that prefix's to delete."""
    if os.geteuid() != 0:
        return
    for link in list(REGISTRY.glob(f"*/{_link(layout, '').name}")):
        delete(link)
    for user in filter(users.named, added):
        others = _other_prefixes(layout, user)
        if others:
            say(f"the user {user} stays, since {others[0].prefix} needs it")
            with suppress(OSError, HostError):
                marker = (
                    None if trust.other_writer(others[0].marker) else records.read(others[0].marker, records.MARKER)
                )
                if marker:
                    _note_as_added(others[0], marker, user)
        elif any(processes.identify(pid).get("user") == user for pid in processes.pids()):
            say(f"the user {user} stays, since a process runs as that user")
        else:
            run(["userdel", user], 60, doing=f"removing user {user}")
    for folder in [*REGISTRY.glob("*"), REGISTRY, REGISTRY.parent]:
        with suppress(OSError):
            folder.rmdir()
