"""The locks in torch's extension caches, and the evidence of who holds each."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Iterator

from . import processes
from .common import Json
from .disk import read_text
from .fingerprint import constants
from .layout import Layout
from .prefix import account

CACHE = "torch_extensions"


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


def _locks_in(cache: Path) -> Iterator[Path]:
    """A build folder is CACHE/OP, or CACHE/py311_cu128/OP."""
    for folder in cache.iterdir():
        with suppress(OSError):
            yield from (path for path in [folder / "lock", *folder.glob("*/lock")] if path.is_file())


def _filesystem(path: Path) -> str:
    rows = [line.split() for line in (read_text(Path("/proc/self/mounts")) or "").splitlines()]
    mounts = {re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), row[1]): row[2] for row in rows}
    return next((mounts[str(parent)] for parent in path.parents if str(parent) in mounts), "unknown")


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
    facts = {"owner": processes.user_name(before.st_uid), "filesystem": _filesystem(lock)}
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
