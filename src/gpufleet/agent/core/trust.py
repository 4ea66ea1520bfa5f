"""Root trusts nothing that another user can write. docs/security.md states the rule; this module applies it.

    running a program              `common.run` asks `runner` and `environment`
    reading a file of others       `opened`, `read` and `text`
    listing a folder of others     `entered`
    writing below a shared folder  `own_folder`
    relying on a path              `other_writer`

Paths are walked by descriptor, one name at a time, so that nobody can swap a part between the check and the use.
"""

from __future__ import annotations

import errno
import grp
import os
import re
import stat
import sys
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, Iterator, Mapping, NamedTuple

from . import users
from .failure import HostError
from .users import NOBODY, User

TEXT_LIMIT = 1 << 20
# In place of a uid, for a group or for everybody.
MANY = -1
_MAX_LINKS = 40
# What a program that runs as someone else gets of root's environment, which may hold tokens.
_SHARED_VARIABLES = re.compile(
    r"PATH|LANG|LC_\w+|TZ|CC|CXX|CPATH|(LD_)?LIBRARY_PATH|PYTHONPATH|JAVA_HOME|(CUDA|NVIDIA|NCCL|GLOO|DS|TORCH|OMP)_\w+"
)

# Whoever sent this request could have sent any other, so their files count as root's. `main` adds to it.
senders = {0, os.geteuid(), *([int(os.environ.get("SUDO_UID", 0))] if os.geteuid() == 0 else [])}


class Untrusted(PermissionError):
    """It is an OSError, so that a caller treats the file as one that it may not read."""

    def __init__(self, path: str | Path, reason: str) -> None:
        super().__init__(errno.EACCES, reason, str(path))


class _Step(NamedTuple):
    descriptor: int
    status: os.stat_result
    is_last: bool

    @property
    def handle(self) -> str:
        """Names this very file, whatever becomes of its path."""
        return f"/proc/{os.getpid()}/fd/{self.descriptor}"

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.status.st_mode)


def _hold(name: str, folder: int | None, make: bool) -> int:
    try:
        # Only a request for a folder makes the automounter mount it.
        return os.open(name, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY, dir_fd=folder)
    except NotADirectoryError:
        return os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
    except FileNotFoundError:
        if not make:
            raise
    with suppress(FileExistsError):
        os.mkdir(name, dir_fd=folder)
    return _hold(name, folder, make=False)


def _walk(path: str | Path, make: bool = False) -> Iterator[_Step]:
    """Each folder and link on the way, and then the file. A link is yielded before it is followed."""
    names = ["/", *os.path.join(os.getcwd() if str(path)[:1] != "/" else "", path).split("/")]
    held: list[int] = []
    folder, links = None, 0
    try:
        while names:
            name, names = names[0], [one for one in names[1:] if one not in ("", ".")]
            held.append(_hold(name, folder, make))
            status = os.fstat(held[-1])
            if stat.S_ISLNK(status.st_mode):
                yield _Step(held[-1], status, False)
                links += 1
                if links > _MAX_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                if status.st_dev != os.stat("/proc").st_dev:
                    target = os.readlink("", dir_fd=held[-1])
                    names = ["/" if target[:1] == "/" else ".", *target.split("/"), *names]
                    continue
                # Only the kernel can follow /proc/PID/exe and its like.
                held.append(os.open(name, os.O_PATH, dir_fd=folder))
                status = os.fstat(held[-1])
            folder = held[-1]
            yield _Step(folder, status, not names)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        for descriptor in held:
            os.close(descriptor)


def _group_is_owner_alone(step: _Step) -> bool:
    """A umask of 002 is common where each user has a group of their own. With an ACL, the group's bits are its mask."""
    owner = users.numbered(step.status.st_uid)
    with suppress(OSError):
        if "system.posix_acl_access" in os.listxattr(step.handle):
            return False
    try:
        group = grp.getgrgid(step.status.st_gid)
    except KeyError:
        return False
    return (group.gr_gid, group.gr_name) == (owner.gid, owner.name) and set(group.gr_mem) <= {owner.name}


def _writers(step: _Step) -> set[int]:
    mode = step.status.st_mode
    # In a sticky folder, such as /tmp, nobody can replace what is another's.
    guarded = step.is_link or (stat.S_ISDIR(mode) and mode & stat.S_ISVTX and not step.is_last)
    shared = mode & stat.S_IWOTH or (mode & stat.S_IWGRP and not _group_is_owner_alone(step))
    return {step.status.st_uid, *([MANY] if shared and not guarded else [])}


def _may(user: User, step: _Step, bit: int) -> bool:
    """`bit` is os.R_OK or os.X_OK."""
    status = step.status
    if status.st_uid == user.uid or step.is_link:
        return True
    return bool(status.st_mode & bit or (status.st_mode & bit << 3 and status.st_gid in user.groups()))


def _other_writers(step: _Step) -> str | None:
    others = _writers(step) - senders
    if not others:
        return None
    where = os.readlink(step.handle)
    return f"other users can write {where}" if MANY in others else f"{users.numbered(min(others)).name} owns {where}"


def other_writer(path: str | Path, ancestors: bool = True) -> str | None:
    """Who else could have made or replaced it, as a clause. What does not exist is judged by the way to it."""
    with suppress(FileNotFoundError, NotADirectoryError):
        for step in _walk(path):
            reason = _other_writers(step) if ancestors or step.is_last else None
            if reason:
                return reason
    return None


@lru_cache(maxsize=None)
def own_path(path: str) -> str:
    """A PATH without the folders in which another user could put a program for root."""
    if os.geteuid() != 0:
        return path
    return ":".join(one for one in path.split(":") if one[:1] == "/" and os.path.isdir(one) and not other_writer(one))


def runner(program: str, found: bool, user: str | None = None) -> User | None:
    """As whom root runs a program. None stands for this process's own user.

    `found` is for a program that is neither the system's own tool nor gpufleet's. It runs as `user`, unless that is
    root; else as its owner; else as nobody. Root runs it only if it is root's alone and closed to everyone else, as in
    /root, where nobody could not run it and no other user can have touched it.
    """
    if os.geteuid() != 0 or (not found and (program == sys.executable or not other_writer(program))):
        return None
    chosen = users.named(user) if user else None
    if user and chosen is None:
        raise HostError(f"there is no user {user}")
    if chosen and chosen.uid:
        return chosen
    nobody, owners, reachable = users.numbered(NOBODY), set(), True
    for step in _walk(program):
        owners |= _writers(step) - {0}
        reachable = reachable and _may(nobody, step, os.X_OK)
    if not owners and not reachable:
        return None
    return users.numbered(min(owners)) if len(owners) == 1 and MANY not in owners else nobody


def environment(env: Mapping[str, str], user: User | None) -> dict[str, str]:
    """What a program gets of `env`, where `runner` gave that user."""
    if user is None:
        return {name: own_path(value) if name == "PATH" else value for name, value in env.items()}
    kept = {
        name: value for name, value in env.items() if os.environ.get(name) != value or _SHARED_VARIABLES.fullmatch(name)
    }
    return {"HOME": user.home, "USER": user.name, **kept}


@contextmanager
def _reached(path: str | Path) -> Iterator[_Step]:
    """Another user's link leads only where that user could have gone and read, so it lends them none of our rights."""
    lenders: list[User] = []
    for step in _walk(path):
        for user in lenders:
            if not _may(user, step, os.R_OK if step.is_last else os.X_OK):
                raise Untrusted(path, f"a link of {user.name} leads to what that user may not read")
        if step.is_link and step.status.st_uid not in senders:
            lenders.append(users.numbered(step.status.st_uid))
        if step.is_last:
            yield step


@contextmanager
def entered(folder: str | Path) -> Iterator[Path]:
    """A folder that others may have put there, by a name that stays on it."""
    with _reached(folder) as step:
        yield Path(step.handle)


@contextmanager
def opened(path: str | Path) -> Iterator[BinaryIO]:
    """A file that others may have put there. A FIFO would never end, and opening a device can be enough to do harm."""
    with _reached(path) as step:
        if not stat.S_ISREG(step.status.st_mode):
            raise Untrusted(path, "Not a regular file")
        # Some regular files of /proc wait for ever.
        with open(os.open(step.handle, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            yield file


def read(path: str | Path, limit: int) -> bytes:
    """Its first bytes, up to `limit`."""
    with opened(path) as file:
        return file.read(min(limit, os.fstat(file.fileno()).st_size)) or b""


def text(path: str | Path, limit: int = TEXT_LIMIT) -> str:
    """As `read`. It is empty for a file that is missing or cannot be read."""
    try:
        return read(path, limit).decode(errors="replace")
    except OSError:
        return ""


def _maps_our_files_to_its_owner(step: _Step) -> bool:
    """As NFS does with root_squash, and CIFS with uid=."""
    name = f".gpufleet-{os.urandom(8).hex()}"
    with suppress(OSError):
        os.close(os.open(name, os.O_CREAT | os.O_EXCL, 0o600, dir_fd=step.descriptor))
        try:
            return os.stat(name, dir_fd=step.descriptor, follow_symlinks=False).st_uid == step.status.st_uid
        finally:
            os.unlink(name, dir_fd=step.descriptor)
    return False


@contextmanager
def own_folder(folder: Path) -> Iterator[Path]:
    """Make a folder below one that others may write. The path yielded stays on it, for our child processes too."""
    fix = "Delete it or make it root's, or choose a folder that only root can write."
    for step in _walk(folder, make=True):
        reason = _other_writers(step) if step.is_link or step.is_last else None
        if reason and (step.is_link or MANY in _writers(step) or not _maps_our_files_to_its_owner(step)):
            raise HostError(f"nothing is written to {folder}, since {reason}{', a link' * step.is_link}", fix)
        if step.is_last:
            yield Path(step.handle)
