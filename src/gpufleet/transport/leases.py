"""Holding hosts' locks for as long as a command runs."""

from contextlib import suppress

import gevent

from gpufleet.agent.actions import claim
from gpufleet.agent.core import lease
from gpufleet.agent.core.common import HostError
from gpufleet.agent.core.layout import Layout
from gpufleet.agent.core.lease import RENEW_SECONDS
from gpufleet.snapshot.host import Snapshot
from gpufleet.transport.identity import INHERITED
from gpufleet.transport.remote import Remote, on_each

RESERVE_SECONDS = 60
RELEASE_SECONDS = 5

_held: dict[str, tuple[Remote, Layout, gevent.Greenlet]] = {}


def _renew(remote: Remote, layout: Layout) -> None:
    while True:
        gevent.sleep(RENEW_SECONDS)
        if remote.is_up:
            with suppress(HostError):  # the next step finds out, and says why
                remote.call(lease.renew, RENEW_SECONDS)(layout=layout)


def hold(remote: Remote, snapshot: Snapshot, again: bool = False) -> None:
    """`again` is for after a reboot or a child deploy, which end the session that the lock lives by."""
    name, layout, state = remote.host.name, snapshot.layout, snapshot.state
    if state.refusal or "state" in snapshot.errors:
        raise HostError(*state.refusal or (f"its records could not be read: {snapshot.errors['state']}",))
    if again or name not in _held:
        remote.run(claim.reserve, RESERVE_SECONDS)(
            layout=layout, claim=state.claim.model_dump() if state.claim else None
        )
    if name not in _held:
        _held[name] = (remote, layout, gevent.spawn(_renew, remote, layout))


def any_held() -> bool:
    return bool(_held)


def _release(name: str) -> None:
    remote, layout, renewing = _held.pop(name)
    renewing.kill()
    if remote.is_up and not INHERITED:
        remote.call(lease.give_up, RELEASE_SECONDS)(layout=layout)


def release(*names: str) -> None:
    """Of those hosts, or of all. One that fails ends with its session anyway."""
    on_each([name for name in names or _held if name in _held], _release)
