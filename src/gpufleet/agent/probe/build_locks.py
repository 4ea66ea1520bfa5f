"""The locks in torch's extension caches, and the evidence of who holds each."""

from __future__ import annotations

import os
import re
import stat
from collections import defaultdict
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Collection, Iterator, NamedTuple, Tuple

from ..core import processes, trust, users
from ..core.common import HostError, at_once
from ..core.disk import read_text
from ..core.fingerprint import constants
from ..core.layout import Layout
from . import kernel

if TYPE_CHECKING:
    from ..protocol import readings

Inode = Tuple[int, int]

CACHE = "torch_extensions"
LOCK = "lock"
# Anyone can name any folder as their cache.
MOST_FOLDERS = 5000
NINJA_BYTES = 64 << 10
# On any other, a process of another machine may hold a lock.
LOCAL_FILESYSTEMS = {
    *("btrfs", "ext2", "ext3", "ext4", "f2fs", "jfs", "overlay", "ramfs", "rootfs", "tmpfs", "xfs", "zfs"),
}


class FoundLock(NamedTuple):
    path: str
    owner: str
    built_by: str | None
    in_build_folder: bool
    file: Inode
    changed: int
    folder: Inode


def _homes() -> set[Path]:
    """Find home folders without listing a directory service's users, which can take minutes."""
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


def _lock_status(folder: Path) -> os.stat_result | None:
    """torch writes nothing into its lock."""
    with suppress(OSError):
        status = os.lstat(folder / LOCK)
        return status if stat.S_ISREG(status.st_mode) and status.st_size == 0 else None
    return None


def _is_build_folder(folder: Path, path: Path) -> bool:
    """Whether torch builds there, by its build file or, since the lock comes before that, by the folder's name."""
    in_cache = CACHE in (one.name for one in list(path.parents)[:2])
    if in_cache or re.fullmatch(r"py\d+_(cpu|cu\d+)", path.parent.name):
        return True
    return "-DTORCH_EXTENSION_NAME=" in trust.text(folder / "build.ninja", NINJA_BYTES)


def _built_by(folder: Path) -> str | None:
    """The version of the torch whose headers the build used."""
    words = trust.text(folder / "build.ninja", NINJA_BYTES).split()
    for word in (word for word in words if word.endswith("/torch/include")):
        return str(constants(Path(word[word.index("/") :]).with_name("version.py")).get("__version__") or "") or None
    return None


def lock_in(folder: Path) -> FoundLock | None:
    """`folder` is from `trust.entered`. None unless it has a lock that is, or may be, torch's."""
    status, path = _lock_status(folder), Path(os.readlink(folder))
    certain = bool(status) and _is_build_folder(folder, path)
    if status is None or not (certain or os.listdir(folder) == [LOCK]):
        return None
    around = folder.stat()
    return FoundLock(
        path=str(path / LOCK),
        owner=users.numbered(status.st_uid).name,
        built_by=_built_by(folder),
        in_build_folder=certain,
        file=(status.st_dev, status.st_ino),
        changed=status.st_ctime_ns,
        folder=(around.st_dev, around.st_ino),
    )


def _subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        listed = islice(entries, MOST_FOLDERS + 1)
        return [Path(entry.path) for entry in listed if entry.is_dir(follow_symlinks=False) or entry.is_symlink()]


def _locks_in(cache: Path) -> list[FoundLock]:
    """A build folder is CACHE/OP, or CACHE/py311_cu128/OP."""
    found: list[FoundLock | None] = []
    with trust.entered(cache) as root:
        outer = _subfolders(root)
        waiting = list(outer)
        for count, path in enumerate(waiting):
            if count == MOST_FOLDERS:
                raise HostError(f"it has over {MOST_FOLDERS} folders")
            with suppress(OSError), trust.entered(path) as folder:
                found.append(lock_in(folder))
                waiting += [path / inner.name for inner in _subfolders(folder)] if count < len(outer) else []
    return list(filter(None, found))


def _mounts() -> dict[str, str]:
    rows = [line.split() for line in (read_text(Path("/proc/self/mounts")) or "").splitlines()]
    return {re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), row[1]): row[2] for row in rows}


def _target(link: str, names: Collection[str]) -> Inode | None:
    """The link's inode, since a container sees other paths. The name is compared first: a stat can hang on NFS."""
    try:
        if os.path.basename(os.readlink(link)) not in names:
            return None
    except (FileNotFoundError, ProcessLookupError):
        return None
    with suppress(OSError):  # as on a user's own FUSE mount, which holds no lock that we could see
        status = os.stat(link)
        return status.st_dev, status.st_ino
    return None


def _users(folders: Collection[str]) -> tuple[dict[Inode | None, list[int]], bool]:
    """Who has each lock open or works in each of those folders, and whether some processes are hidden."""
    found: dict[Inode | None, list[int]] = defaultdict(list)
    hidden = os.geteuid() != 0
    for pid in processes.pids():
        try:
            files = {_target(f"/proc/{pid}/fd/{number}", [LOCK]) for number in os.listdir(f"/proc/{pid}/fd")}
            for inode in {*files, _target(f"/proc/{pid}/cwd", folders)}:
                found[inode].append(pid)
        except (FileNotFoundError, ProcessLookupError):
            continue
        except OSError:
            hidden = True
    return found, hidden


def with_evidence(locks: list[FoundLock]) -> Iterator[readings.BuildLock]:
    """Add who uses each lock. Leave out those that went, or were taken anew, while the processes were read."""
    using, hidden = _users({Path(lock.path).parent.name for lock in locks}) if locks else ({}, False)
    mounts, in_container = _mounts(), kernel.in_container()
    for lock in locks:
        path = Path(lock.path)
        after = _lock_status(path.parent)
        if after is None or (after.st_dev, after.st_ino, after.st_ctime_ns) != (*lock.file, lock.changed):
            continue
        holders = using.get(lock.file, [])
        mount = next((str(one) for one in path.parents if str(one) in mounts), "/")
        filesystem = mounts.get(mount, "unknown")
        yield {
            "path": lock.path,
            "owner": lock.owner,
            "built_by": lock.built_by,
            "in_build_folder": lock.in_build_folder,
            "filesystem": filesystem,
            "holders": [processes.identify(pid) for pid in holders[:9]],
            "workers": [processes.identify(pid) for pid in using.get(lock.folder, [])[:9] if pid not in holders],
            # A container's volume is shared with processes that it cannot see.
            "hidden_processes": hidden or (mount != "/" and filesystem != "tmpfs" and in_container),
        }


def examine(lock: Path) -> readings.BuildLock | None:
    with trust.entered(lock.parent) as folder:
        described = lock_in(folder)
    return next(with_evidence([described] if described else []), None)


def find(layout: Layout, timeout: float = 10) -> readings.BuildLocks:
    """`unreadable` names the services' user's cache if that may not be searched, and `unsearched` any that is stuck."""
    entry = users.named(layout.user)
    own = Path(entry.home if entry else "/", ".cache", CACHE)
    caches = {own, Path("/tmp", CACHE), *(home / ".cache" / CACHE for home in _homes()), *_named_caches()}
    with suppress(OSError):
        caches.update(work / CACHE for work in layout.var.iterdir())
    closed = set()

    def search(cache: Path) -> list[FoundLock]:
        try:
            return _locks_in(cache)
        except OSError as error:
            if isinstance(error, PermissionError) and not isinstance(error, trust.Untrusted):
                closed.add(cache)
            return []

    found, unsearched = at_once({str(cache): partial(search, cache) for cache in caches}, timeout, quick=True)
    locks = {lock.path: lock for locks in found.values() for lock in locks}
    return {
        "locks": list(with_evidence([locks[path] for path in sorted(locks)])),
        "unreadable": str(own) if own in closed else None,
        "unsearched": unsearched,
        "all_users": not closed,
    }
