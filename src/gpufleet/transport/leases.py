"""Holding hosts' leases for as long as a command runs."""

from contextlib import suppress
from pathlib import Path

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

# By host and prefix: a step with its own _sudo may have another prefix than the rest.
_held: dict[tuple[str, Path], tuple[Remote, Layout, gevent.Greenlet]] = {}


def _renew(remote: Remote, layout: Layout) -> None:
    while True:
        gevent.sleep(RENEW_SECONDS)
        if remote.is_up:
            with suppress(HostError):  # the next step finds out, and says why
                remote.call(lease.renew, RENEW_SECONDS)(layout=layout)


def hold(remote: Remote, snapshot: Snapshot, again: bool = False) -> None:
    """`again` is for after a reboot or a child deploy, which end the session that the lease lives by."""
    layout, state = snapshot.layout, snapshot.state
    key = remote.name, layout.prefix
    if state.refusal or "state" in snapshot.errors:
        raise HostError(*state.refusal or (f"its records could not be read: {snapshot.errors['state']}",))
    if again or key not in _held:
        remote.run(claim.reserve, RESERVE_SECONDS)(layout=layout, claim=state.claim.to_json() if state.claim else None)
    if key not in _held:
        _held[key] = (remote, layout, gevent.spawn(_renew, remote, layout))


def any_held() -> bool:
    return bool(_held)


def _release(name: str) -> None:
    for remote, layout, renewing in [_held.pop(key) for key in list(_held) if key[0] == name]:
        renewing.kill()
        if remote.is_up and not INHERITED:
            remote.call(lease.give_up, RELEASE_SECONDS)(layout=layout)


def release(*names: str) -> None:
    """Give up the leases of those hosts, or of all. One that cannot be given up ends with its session anyway."""
    on_each({name for name, _ in _held if not names or name in names}, _release)
