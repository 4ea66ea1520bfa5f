"""Child processes and a private folder that end with this process, however it ends."""

import atexit
import itertools
import os
import re
import signal
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import cast

import gevent
import gevent.os
from gevent.lock import Semaphore
from gevent.subprocess import DEVNULL, PIPE, Popen

# Its input ends when we do, also after kill -9.
KEEPER = """\
read -r nothing
for mark in "$0"/*.pid; do pid=${mark##*/}; kill -TERM "-${pid%.pid}"; done
command -p rm -rf "$0" || command -p rm -rf "$0"
"""
# A child signs in by itself, so there is no moment at which it runs unknown to the keeper.
SIGN_IN = ': >"$0/$$.pid" && exec "$@"'
# A socket's path has at most 107 bytes, and ssh expands % and $ in it.
FIT_FOR_SOCKETS = re.compile(r"/[\w./-]{0,50}", re.ASCII)
CLEANING_SECONDS = 5

_first = Semaphore()
_numbers = itertools.count()
_keepers: list[Popen] = []


@cache
def _start_keeper() -> Path:
    usual = tempfile.gettempdir()
    made = tempfile.mkdtemp(prefix="gpufleet-ssh-", dir=usual if FIT_FOR_SOCKETS.fullmatch(usual) else "/tmp")
    streams = {"stdin": PIPE, "stdout": DEVNULL, "stderr": DEVNULL}
    _keepers.append(Popen(["/bin/sh", "-c", KEEPER, made], start_new_session=True, **streams))
    return Path(made)


def folder() -> Path:
    with _first:
        return _start_keeper()


def new_path() -> Path:
    return folder() / str(next(_numbers))


class Child:
    """It has no terminal: it cannot prompt, and Ctrl-C leaves it running, so that leases can still be given up."""

    def __init__(
        self, argv: list[str], env: Mapping[str, str], output: Path, log: Path, stdin: int | None = None
    ) -> None:
        writing = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        streams = [
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0) if stdin is None else (os.POSIX_SPAWN_DUP2, stdin, 0),
            (os.POSIX_SPAWN_OPEN, 1, output, writing, 0o600),
            (os.POSIX_SPAWN_OPEN, 2, log, writing, 0o600),
        ]
        argv = ["/bin/sh", "-c", SIGN_IN, str(folder()), *argv]
        # gevent's Popen forks all of this process, which takes longer than ssh does to log in.
        try:
            self._pid = gevent.os.posix_spawn(argv[0], argv, env, file_actions=streams, setsid=True)
        except NotImplementedError:  # a Python that was built for an old glibc, as conda's and uv's are
            self._pid = gevent.os.posix_spawnp("setsid", ["setsid", *argv], env, file_actions=streams)
        self._ending = gevent.spawn(self._reap)

    def _reap(self) -> int:
        status = gevent.os.waitpid(self._pid, 0)[1]
        (folder() / f"{self._pid}.pid").unlink(missing_ok=True)  # the pid may be used again
        return os.waitstatus_to_exitcode(status)

    def status(self, seconds: float = 0) -> int | None:
        """None if it still runs after that time."""
        if seconds:
            self._ending.join(seconds)
        return cast(int | None, self._ending.value)

    def stop(self) -> None:
        """End it with its own children, such as a jump host's ssh."""
        if self.status() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._pid, signal.SIGTERM)


@atexit.register
def _clean_up() -> None:
    for keeper in _keepers:
        keeper.stdin.close()
        keeper.result.wait(CLEANING_SECONDS)
