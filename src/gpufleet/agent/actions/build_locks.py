"""Removing a build lock that nobody holds."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from ..core import trust, users
from ..core.common import HostError
from ..probe.build_locks import LOCAL_FILESYSTEMS, LOCK, lock_in, with_evidence

if TYPE_CHECKING:
    from ..protocol import readings


def _is_stale(found: readings.BuildLock | None) -> bool:
    in_use = not found or found["holders"] or found["workers"] or found["hidden_processes"]
    return bool(found and not in_use and found["in_build_folder"] and found["filesystem"] in LOCAL_FILESYSTEMS)


def remove_if_stale(path: str) -> bool:
    """Judge it again, and remove it with the rights of its folder's owner. False if it has gone already."""
    if not os.path.lexists(path):
        return False
    with trust.entered(Path(path).parent) as folder:
        described = lock_in(folder)
        if not described or described.path != path or not _is_stale(next(with_evidence([described]), None)):
            raise HostError(f"{path} is no longer certainly stale, so it stays", "Validate again.")
        descriptor = os.open(folder, os.O_PATH)

    def unlink() -> str:
        os.unlink(LOCK, dir_fd=descriptor)
        return ""

    try:
        users.call_as(users.numbered(os.fstat(descriptor).st_uid), unlink)
    finally:
        os.close(descriptor)
    return True
