"""One command at a time may change a host.

A step holds an flock while it runs. Between its steps a command holds a lease, which ends with its SSH session or, if
the network is cut, when it is not renewed.
"""

from __future__ import annotations

import fcntl
import os
import select
import time
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Iterator

from . import processes, records
from .common import PROGRESS_SECONDS, HostError, Json, say
from .disk import delete, write_text
from .layout import Layout

if TYPE_CHECKING:
    from ..protocol import readings

RENEW_SECONDS = 30
LEASE_SECONDS = 3 * RENEW_SECONDS
REFUSAL = "another deploy is changing"
WAIT_FIX = f"Wait until it has finished. If it has died, its lease ends within {LEASE_SECONDS} s."

# Who sent this request: `token`, `who`, `user`, `command` and, if it runs on this machine, its `pid`.
caller: Json = {}


def _session() -> list[int] | None:
    """The process that ends when the caller does, and its start time."""
    servers = (pid for pid in processes.lineage(os.getpid()) if processes.identify(pid).get("name", "")[:4] == "sshd")
    pid = caller.get("pid") or next(servers, None)
    started = processes.start_of(pid) if pid else None
    return [pid, started] if pid and started is not None else None


def caller_is_gone() -> bool:
    output = select.poll()
    output.register(1, 0)  # which still reports an error or a hang-up
    return bool(output.poll(0))


def _read(layout: Layout) -> readings.LeaseRecord | None:
    """A damaged lease must not keep everyone out. One of a newer format may well be alive, and is an error."""
    return records.read(layout.lease, records.LEASE)


def _is_ours(lease: readings.LeaseRecord | None) -> bool:
    return bool(lease and lease["token"] == caller.get("token"))


def _is_alive(lease: readings.LeaseRecord, busy: bool) -> bool:
    session = lease["session"]
    if lease["boot"] != processes.boot_id() or (session and processes.start_of(session[0]) != session[1]):
        return False
    return bool(busy or time.monotonic() - lease["renewed"] < LEASE_SECONDS)


def _is_busy(layout: Layout) -> bool:
    try:
        with open(os.open(layout.flock, os.O_RDONLY | os.O_NONBLOCK)) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def observe(layout: Layout, busy: bool | None = None) -> readings.Lease:
    """`holder` is another command that is alive. `busy` without one is a step that has outlived its command."""
    lease, busy = _read(layout), _is_busy(layout) if busy is None else busy
    alive = lease and not _is_ours(lease) and _is_alive(lease, busy)
    holder = f"{lease['who']}, since {lease['since']}" if lease and alive else None
    return {"holder": holder, "ours": _is_ours(lease), "busy": busy}


def refusal(layout: Layout, holder: str | None) -> HostError:
    return HostError(f"{REFUSAL} {layout.prefix}" + (f": {holder}" if holder else ""), WAIT_FIX)


def grant(layout: Layout) -> None:
    """Give the caller the lease. Call it only within `flocked`."""
    lease = _read(layout)
    if lease and not _is_ours(lease):
        say(f"taking over the lease of {lease['who']}, which has died")
    since = lease["since"] if lease and _is_ours(lease) else time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())
    _write(layout, since)


def _write(layout: Layout, since: str) -> None:
    lease: readings.LeaseRecord = {
        "token": caller["token"],
        "who": caller["who"],
        "since": since,
        "boot": processes.boot_id(),
        "session": _session(),
        "renewed": time.monotonic(),
    }
    if not caller_is_gone():  # an orphan has no session, and would seem to live until the lease runs out
        write_text(layout.lease, records.LEASE.text(lease))


def renew(layout: Layout) -> None:
    lease = _read(layout)
    if lease and _is_ours(lease):
        _write(layout, lease["since"])


def give_up(layout: Layout) -> None:
    if _is_ours(_read(layout)):
        delete(layout.lease)


def outwait(layout: Layout, seconds: float) -> None:
    """Wait for the step that a dead command has left running, such as a switch."""
    for waited in range(int(seconds)):
        found = observe(layout)
        if found["holder"] or not found["busy"]:
            return
        if waited % PROGRESS_SECONDS == 0:
            say("waiting for the last step of an interrupted deploy to end")
        time.sleep(1)
    raise refusal(layout, None)


@contextmanager
def flocked(layout: Layout) -> Iterator[None]:
    descriptor = os.open(layout.flock, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        for _ in range(10):  # a probe takes it for a moment
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.05)
        else:
            raise refusal(layout, observe(layout, busy=True)["holder"])
        holder = observe(layout, busy=False)["holder"]
        if holder:
            raise refusal(layout, holder)
        try:
            yield
        finally:
            with suppress(OSError):  # a full disk
                renew(layout)
    finally:
        os.close(descriptor)
