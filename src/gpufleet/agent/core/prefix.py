"""Whether a prefix is ours, and may be trusted."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Sequence

from . import records, trust, users
from .common import HostError
from .layout import Layout

if TYPE_CHECKING:
    from ..protocol.stacks import Marker


def owner(user: str) -> tuple[int, int] | None:
    """The ids to give that user's files; None where they are ours as they are."""
    entry = users.named(user)
    return (entry.uid, entry.gid) if entry and os.geteuid() == 0 else None


def unreadable(user: str, paths: Sequence[Path], mode: int = os.R_OK) -> Path | None:
    """The first path that `user` cannot read. The kernel is asked, so that ACLs and NFS rules count."""

    def first() -> str:
        return next((str(path) for path in paths if not os.access(path, mode)), "")

    entry = users.named(user)
    found = users.call_as(entry, first) if entry else first()
    return Path(found) if found else None


def distrust(layout: Layout) -> HostError | None:
    """Root runs the programs of a prefix, and deletes the users that its marker names."""
    root = os.geteuid() == 0  # without it, the folders above are often an administrator's
    relied_on = {layout.marker, *layout.owned()} - {layout.prefix / "models", layout.archives, layout.logs}
    relied_on |= {layout.logs} if os.path.isdir(layout.supervisor) else set()
    relied_on |= {layout.current / "stack/bin/python", *layout.stacks.glob("*/bin/python")} if root else set()
    for path in [layout.prefix, *sorted(relied_on)]:
        reason = trust.other_writer(path, ancestors=root)
        if reason:
            fix = f"Choose a `prefix` that only {'root' if root else 'you'} can write, or take that right away."
            return HostError(f"{layout.prefix} cannot be trusted, since {reason}", fix)
    return None


def _has_lost_its_marker(layout: Layout) -> bool:
    is_linked = layout.current.is_symlink() and re.fullmatch("releases/[0-9a-f]{12}", os.readlink(layout.current))
    return bool(is_linked or layout.history.exists())


def restored_marker(layout: Layout) -> Marker:
    """A user that gpufleet added has its home in the prefix."""
    user = users.named(layout.user)
    return {"created_users": [layout.user] if user and user.home == str(layout.var) else []}


def read_marker(layout: Layout) -> Marker:
    return records.read(layout.marker, records.MARKER) or restored_marker(layout)


def is_installed(layout: Layout) -> bool:
    return not read_marker(layout).get("removed") if os.path.lexists(layout.marker) else _has_lost_its_marker(layout)
