"""The host's users, and acting as one of them."""

from __future__ import annotations

import os
import pwd
import sys
from contextlib import suppress
from typing import Callable, NamedTuple

from .failure import HostError

NOBODY = 65534
# Popen has no `user` in Python 3.8, and its preexec_fn is not safe beside threads.
_BECOME = """\
import os, sys
name, uid, *groups = sys.argv[1].split(":")
try:
    os.setgroups(list(map(int, groups))), os.setgid(int(groups[0])), os.setuid(int(uid))
    os.execv(sys.argv[2], sys.argv[2:])
except OSError as error:
    sys.exit(f"cannot run {sys.argv[2]} as {name}: {error.strerror}")
"""


class User(NamedTuple):
    name: str
    uid: int
    gid: int
    home: str

    def groups(self) -> list[int]:
        return list(dict.fromkeys([self.gid, *os.getgrouplist(self.name, self.gid)]))

    def command(self, argv: list[str]) -> list[str]:
        """How root starts that program as this user."""
        return [sys.executable, "-ISc", _BECOME, ":".join(map(str, [self.name, self.uid, *self.groups()])), *argv]


def named(name: str) -> User | None:
    try:
        entry = pwd.getpwnam(name)
    except KeyError:
        return None
    return User(entry.pw_name, entry.pw_uid, entry.pw_gid, entry.pw_dir)


def numbered(uid: int) -> User:
    """Containers and network file systems have ids with no name."""
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        return User(f"uid {uid}", uid, NOBODY, "/nonexistent")
    return User(entry.pw_name, uid, entry.pw_gid, entry.pw_dir)


def call_as(user: User, work: Callable[[], str]) -> str:
    """Return what `work` gives in a child that has only that user's rights. Without root it has ours."""
    if os.geteuid() != 0:
        return work()
    groups = user.groups()
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            with suppress(PermissionError):  # refused in some user namespaces
                os.setgroups(groups)
            os.setgid(user.gid)
            os.setuid(user.uid)
            os.write(writer, b"+" + os.fsencode(work()))
        except OSError as error:
            os.write(writer, f"-{error.strerror}".encode())
        finally:
            os._exit(0)
    os.close(writer)
    answer = os.fsdecode(os.read(reader, 8192))
    os.close(reader)
    os.waitpid(child, 0)
    if answer[:1] != "+":
        raise HostError(f"cannot act as the user {user.name}: {answer[1:] or 'the attempt ended'}")
    return answer[1:]
