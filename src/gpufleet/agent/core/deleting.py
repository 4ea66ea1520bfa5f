"""Deleting a tree without following a link or crossing a mount."""

from __future__ import annotations

import errno
import os
import re
import stat
from contextlib import suppress
from pathlib import Path
from typing import Callable

Keep = Callable[[Path, os.stat_result], bool]


def _mount_of(descriptor: int) -> object:
    """A bind mount has the device number of what is around it, so the kernel's own id is needed."""
    with suppress(FileNotFoundError), open(f"/proc/self/fdinfo/{descriptor}") as file:
        return re.findall(r"mnt_id:\s*(\d+)", file.read()), os.fstat(descriptor).st_dev
    return os.fstat(descriptor).st_dev


def _remove(parent: int, path: Path, mount: object, keep: Keep | None) -> None:
    """By descriptors, since the folders may be those of a user who swaps them for links meanwhile."""
    try:
        status = os.stat(path.name, dir_fd=parent, follow_symlinks=False)
        if not stat.S_ISDIR(status.st_mode):
            if not (keep and keep(path, status)):
                os.unlink(path.name, dir_fd=parent)
            return
        folder = os.open(path.name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        try:
            if _mount_of(folder) != mount:
                return
            for name in os.listdir(folder):
                _remove(folder, path / name, mount, keep)
        finally:
            os.close(folder)
        os.rmdir(path.name, dir_fd=parent)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EBUSY):  # the last is a mounted file
            raise OSError(error.errno, error.strerror, str(path)) from None


def delete(path: Path, keep: Keep | None = None) -> None:
    """What is mounted there stays, as do the files that `keep` chooses, and so the folders above them."""
    try:
        parent = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, NotADirectoryError):
        return
    try:
        _remove(parent, path, _mount_of(parent), keep)
    finally:
        os.close(parent)


def is_beyond_a_mount(path: Path, root: Path) -> bool:
    """Whether the way down from `root` to that folder passes a link or a mount point."""
    ways = [path, *(parent for parent in path.parents if root in parent.parents)]
    descriptors = [os.open(one, os.O_PATH | os.O_NOFOLLOW) for one in [root.resolve(), *ways]]
    try:
        linked = any(stat.S_ISLNK(os.fstat(one).st_mode) for one in descriptors)
        return linked or any(_mount_of(one) != _mount_of(descriptors[0]) for one in descriptors)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
