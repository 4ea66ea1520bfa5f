"""The locks in torch's extension caches, and the evidence of who holds each."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Iterator

from . import kernel, processes
from .common import Failure, Json
from .disk import read_text
from .fingerprint import constants
from .layout import Layout
from .prefix import account

CACHE = "torch_extensions"
# On any other, a process of another machine may hold a lock.
LOCAL_FILESYSTEMS = {
    "btrfs",
    "ext2",
    "ext3",
    "ext4",
    "f2fs",
    "jfs",
    "overlay",
    "ramfs",
    "rootfs",
    "tmpfs",
    "xfs",
    "zfs",
}


def _homes() -> set[Path]:
    """Without listing a directory service's users, which can take minutes."""
    rows = [line.split(":") for line in (read_text(Path("/etc/passwd")) or "").splitlines()]
    return {*(Path(row[5]) for row in rows if len(row) > 5), *Path("/home").glob("*"), Path(os.path.expanduser("~"))}


def _named_caches() -> Iterator[Path]:
    for env in [
        processes.login_environment(),
        dict(os.environ),
        *filter(None, map(processes.environment_of, processes.pids())),
    ]:
        for name, below in (("TORCH_EXTENSIONS_DIR", ""), ("XDG_CACHE_HOME", CACHE), ("HOME", f".cache/{CACHE}")):
            if env.get(name, "").startswith("/"):
                yield Path(env[name], below)


def _is_lock(path: Path) -> bool:
    return path.name == "lock" and path.is_file() and not path.is_symlink()


def _locks_in(cache: Path) -> Iterator[Path]:
    """A build folder is CACHE/OP, or CACHE/py311_cu128/OP."""
    for folder in cache.iterdir():
        with suppress(OSError):
            yield from (path for path in [folder / "lock", *folder.glob("*/lock")] if _is_lock(path))


def _mount_of(path: Path) -> tuple[str, str]:
    """Its mount point and its type of file system."""
    rows = [line.split() for line in (read_text(Path("/proc/self/mounts")) or "").splitlines()]
    mounts = {re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), row[1]): row[2] for row in rows}
    return next(((str(one), mounts[str(one)]) for one in path.parents if str(one) in mounts), ("/", "unknown"))


def _points_at(link: str, name: str, wanted: os.stat_result) -> bool:
    """By inode, since a process in a container sees another path. By name first, since a stat can hang on NFS."""
    try:
        return os.path.basename(os.readlink(link)) == name and os.path.samestat(os.stat(link), wanted)
    except (FileNotFoundError, ProcessLookupError):
        return False


def _users_of(lock: Path) -> Json:
    holders, workers, hidden = [], [], os.geteuid() != 0
    file, folder = lock.stat(), lock.parent.stat()
    for pid in processes.pids():
        try:
            if any(_points_at(f"/proc/{pid}/fd/{fd}", lock.name, file) for fd in os.listdir(f"/proc/{pid}/fd")):
                holders.append(processes.identify(pid))
            elif _points_at(f"/proc/{pid}/cwd", lock.parent.name, folder):
                workers.append(processes.identify(pid))
        except (FileNotFoundError, ProcessLookupError):
            continue
        except OSError:
            hidden = True
    return {"holders": holders, "workers": workers, "hidden_processes": hidden}


def _built_by(folder: Path) -> str | None:
    """The version of the torch whose headers the build used."""
    with suppress(OSError):
        for package in re.findall(r"(/\S*/torch)/include\b", read_text(folder / "build.ninja") or "")[:1]:
            return constants(Path(package, "version.py")).get("__version__")
    return None


def examine(lock: Path) -> Json | None:
    """None if the lock went, or was taken anew, while the processes were being read."""
    try:
        before = lock.stat()
        users = _users_of(lock)
        after = lock.stat()
    except FileNotFoundError:
        return None
    if (before.st_ino, before.st_ctime_ns) != (after.st_ino, after.st_ctime_ns):
        return None
    mount, filesystem = _mount_of(lock)
    # A container's volume is shared with processes that it cannot see.
    users["hidden_processes"] |= mount != "/" and filesystem != "tmpfs" and kernel.in_container()
    facts = {"owner": processes.user_name(before.st_uid), "filesystem": filesystem}
    return {"path": str(lock), **facts, "built_by": _built_by(lock.parent), **users}


def find(layout: Layout) -> Json:
    """`unreadable` names the services' user's cache if that could not be searched."""
    entry = account(layout.user)
    own = Path(entry.pw_dir if entry else "/", ".cache", CACHE)
    caches = {own, Path("/tmp", CACHE), *(home / ".cache" / CACHE for home in _homes()), *_named_caches()}
    with suppress(OSError):
        caches.update(work / CACHE for work in layout.var.iterdir())
    locks: set[Path] = set()
    closed = set()
    for cache in caches:
        try:
            locks.update(lock.resolve() for lock in _locks_in(cache))
        except PermissionError:
            closed.add(cache)
        except OSError:
            continue
    found = list(filter(None, map(examine, sorted(locks))))
    return {"locks": found, "unreadable": str(own) if own in closed else None, "all_users": not closed}


def remove_if_stale(path: str) -> bool:
    """Judge it again, and remove it. False if it has gone already."""
    lock = Path(path)
    try:
        # Through the folder's descriptor: its owner could swap a part of the path for a link to root's files.
        folder = os.open(lock.parent, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return False
    try:
        before = os.stat(lock.name, dir_fd=folder, follow_symlinks=False)
        found = examine(lock)
        after = os.stat(lock.name, dir_fd=folder, follow_symlinks=False)
        same = os.readlink(f"/proc/self/fd/{folder}") == str(lock.parent) and before.st_ctime_ns == after.st_ctime_ns
        in_use = not found or found["holders"] or found["workers"] or found["hidden_processes"]
        if in_use or not same or not found or found["filesystem"] not in LOCAL_FILESYSTEMS or not _is_lock(lock):
            raise Failure(f"{lock} is no longer certainly stale, so it stays", "Validate again.")
        os.unlink(lock.name, dir_fd=folder)
    except FileNotFoundError:
        return False
    finally:
        os.close(folder)
    return True
