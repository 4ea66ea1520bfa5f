"""Which of a host's replicas may get requests. The host keeps the record, and the control machine tells the gateways.

Only the host knows, in the middle of its step, which replica stops next. So it writes that down and waits, while the
control machine follows the record. If nobody follows, the step goes on.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Collection, Mapping

from .. import trials
from ..core import history, records, withdrawals
from ..core.common import HostError, say
from ..core.disk import delete, read_text, swap_link, write_text
from ..core.layout import Layout
from ..core.lease import flocked

if TYPE_CHECKING:
    from ..protocol.releases import HostRoutes, Replica, Rotation, ServiceEntry

POLL_SECONDS = 10
# Longer than a poll and the slowest update of a gateway.
FOLLOWER_SECONDS = 90


def _read(layout: Layout) -> Rotation:
    return records.read(layout.rotation, records.ROTATION) or {"epoch": "", "serial": 0, "replicas": {}}


def _write(layout: Layout, replicas: dict[str, Replica]) -> int | None:
    """Return the new serial, if anything has changed."""
    record = _read(layout)
    if replicas == record["replicas"]:
        return None
    record = {"epoch": record["epoch"] or os.urandom(8).hex(), "serial": record["serial"] + 1, "replicas": replicas}
    try:
        write_text(layout.rotation, records.ROTATION.text(record), spares=layout.spares)
    except OSError as error:  # it must not stop the way back
        say(f"the gateways cannot be told: {error}")
        return None
    return record["serial"]


def _is_awaited(layout: Layout, serial: int) -> bool:
    """The link's target is the last serial that the gateways were told."""
    try:
        told, when = int(os.readlink(layout.follower)), layout.follower.lstat().st_mtime
    except (OSError, ValueError):
        return False
    return told < serial and abs(time.time() - when) < FOLLOWER_SECONDS


def take_out(layout: Layout, names: Collection[str]) -> None:
    """Return when no gateway sends them new requests."""
    replicas = _read(layout)["replicas"]
    leaving = [name for name in names if name in replicas and replicas[name]["serving"]]
    for name in leaving:
        replicas[name]["serving"] = False
    serial, deadline = _write(layout, replicas), time.monotonic() + 2 * FOLLOWER_SECONDS
    if serial and _is_awaited(layout, serial):
        say(f"taking {', '.join(leaving)} out of the gateways")
    while serial and _is_awaited(layout, serial) and time.monotonic() < deadline:
        time.sleep(0.05)


def put_in(layout: Layout, services: Mapping[str, ServiceEntry], ready: Collection[str]) -> None:
    """`services` are all of the current release. Those of them that are `ready` serve as it has them."""
    replicas = {name: one for name, one in _read(layout)["replicas"].items() if name in services}
    for name in ready:
        replicas.pop(name, None)
        if "endpoint" in services[name]:
            replicas[name] = {"endpoint": services[name]["endpoint"], "serving": True}
    _write(layout, replicas)


def current(layout: Layout) -> HostRoutes:
    """The record, with the keys of those that serve."""
    record = _read(layout)
    found: HostRoutes = {"epoch": record["epoch"], "serial": record["serial"], "replicas": []}
    for name, replica in sorted(record["replicas"].items()):
        endpoint, serving = replica["endpoint"], replica["serving"]
        key = read_text(layout.secret(name, endpoint["secret"])) if serving else None
        found["replicas"].append(
            {
                "name": name,
                "models": endpoint["models"],
                "address": endpoint["bind"],
                "port": endpoint["port"],
                "health_page": endpoint["health_page"],
                "key": key,
                "serving": bool(key),
            }
        )
    return found


def follow(layout: Layout, told: int | None) -> HostRoutes:
    """Note that the gateways know that serial, and wait a while for another. The first call gives None."""
    if told is not None and not layout.follower.is_symlink():
        raise HostError("nobody follows any longer")
    told, wait = (_read(layout)["serial"], 0) if told is None else (told, POLL_SECONDS)
    with suppress(OSError):  # on a full disk, the step just does not wait
        swap_link(layout.follower, str(told))
    deadline = time.monotonic() + wait
    while _read(layout)["serial"] == told and layout.follower.is_symlink() and time.monotonic() < deadline:
        time.sleep(0.05)
    return current(layout)


def _put_back(layout: Layout) -> None:
    services, health, recorded = history.services(layout), history.health_of(layout.current), _read(layout)["replicas"]
    withdrawn = withdrawals.applying_to(layout, services)
    left_out = [
        name
        for name, entry in services.items()
        if "endpoint" in entry and recorded.get(name) != {"endpoint": entry["endpoint"], "serving": True}
        if name not in withdrawn
    ]
    calls = {
        f"{name} {key}": call for name in left_out if name in health for key, call in health[name]["ready"].items()
    }
    unready = {key.split()[0] for key, result in trials.run(calls).items() if result["error"]}
    if history.release(layout, layout.current.resolve().name):
        put_in(layout, services, [name for name in left_out if name not in unready])


def settle(layout: Layout) -> HostRoutes:
    """End the following. Replicas that a failed or interrupted step has left out come back, if they are ready."""
    if layout.flock.exists():
        with suppress(HostError), flocked(layout):  # another step is at work, and keeps the record itself
            delete(layout.follower)
            _put_back(layout)
    return current(layout)
