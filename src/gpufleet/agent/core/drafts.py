"""Replacing files in two steps: writing, which can fail, and renaming, which needs no room."""

from __future__ import annotations

import errno
import os
from contextlib import suppress
from pathlib import Path
from typing import Sequence

from .deleting import delete

FULL = (errno.ENOSPC, errno.EDQUOT)
SPARE_BYTES = 32 << 10


def _fill(descriptor: int, data: bytes, owner: tuple[int, int] | None) -> None:
    with open(descriptor, "wb") as file:
        file.write(data)
        file.truncate()
        if owner:
            os.fchown(descriptor, *owner)
        os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems refuse it
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def provide_spares(folder: Path, count: int) -> None:
    """Files that hold room for later. Merely deleting one would give its room to whoever is filling the disk."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for path in (folder / str(number) for number in range(count)):
        if not path.exists() or path.stat().st_size < SPARE_BYTES:
            # Random, since some file systems store no zeros.
            _fill(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), os.urandom(SPARE_BYTES), None)


class Draft:
    """A file's next content, synced beside it. On a full disk it is written over a file of one of the `spares`."""

    def __init__(self, target: Path, spares: Sequence[Path] = (), tag: str = "new") -> None:
        self.target, self.spares = target, spares
        self.path = target.with_name(f".{target.name}.{tag}")

    def _take_spare(self, error: OSError) -> None:
        for spare in (spare for folder in self.spares for spare in folder.glob("*")) if error.errno in FULL else ():
            with suppress(OSError):  # it is on another file system
                os.replace(spare, self.path)
                return
        self.discard()
        raise OSError(error.errno, error.strerror, str(self.target))

    def write(self, text: str, mode: int = 0o644, owner: tuple[int, int] | None = None) -> Draft:
        self.target.parent.mkdir(parents=True, exist_ok=True)
        self.discard()
        try:
            _fill(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), text.encode(), owner)
        except OSError as error:
            self._take_spare(error)
            _fill(os.open(self.path, os.O_WRONLY), text.encode(), owner)
            self.path.chmod(mode)
        return self

    def link(self, target: str | Path) -> Draft:
        self.discard()
        try:
            self.path.symlink_to(target)
        except OSError as error:
            self._take_spare(error)
            self.discard()
            self.path.symlink_to(target)
        return self

    def commit(self) -> None:
        os.replace(self.path, self.target)

    def discard(self) -> None:
        if os.path.lexists(self.path):
            delete(self.path)
