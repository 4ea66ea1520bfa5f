"""The routing tables of a host's gateways. They hold the replicas' keys, so they are kept among the secrets."""

from __future__ import annotations

import fcntl
import os
from contextlib import contextmanager
from typing import TYPE_CHECKING, Iterator

from ..core import history, records
from ..core.common import Exited, HostError, tail
from ..core.disk import write_text
from ..core.layout import ROUTES, Layout
from ..core.prefix import owner
from ..probe import services
from .lifecycle import run_as

if TYPE_CHECKING:
    from ..protocol.releases import HostRoutes, RoutingTable
    from ..protocol.results import Result

UPDATE_SECONDS = 15


def is_older(new: HostRoutes, old: HostRoutes | None) -> bool:
    """Two commands may tell of one host, and the one that asked first may come last."""
    return bool(old and old["epoch"] == new["epoch"] and new["serial"] < old["serial"])


def _merged(table: RoutingTable, news: dict[str, HostRoutes], inventory: list[str] | None) -> RoutingTable:
    hosts = {name: one for name, one in table["hosts"].items() if inventory is None or name in inventory}
    hosts.update({name: one for name, one in news.items() if not is_older(one, hosts.get(name))})
    hosts = {name: one for name, one in hosts.items() if one["epoch"] or one["replicas"]}
    return {"complete": table["complete"] or inventory is not None, "hosts": hosts}


@contextmanager
def _in_turn(layout: Layout) -> Iterator[None]:
    """A gateway is told by commands that do not hold its host. The call's own deadline ends the wait."""
    descriptor = os.open(layout.routing_lock, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def update(layout: Layout, news: dict[str, HostRoutes], inventory: list[str] | None) -> list[str]:
    """Return when the gateways route so, with the hosts that they know. With `inventory`, they forget all others."""
    known: set[str] = set()
    for name, entry in history.services(layout).items():
        if not history.is_gateway(entry):
            continue
        path = layout.secret(name, ROUTES)
        with _in_turn(layout):
            before = records.read(path, records.ROUTES)
            table = _merged(before or {"complete": False, "hosts": {}}, news, inventory)
            if table != before:
                write_text(path, records.ROUTES.text(table), 0o400, owner(layout.user))
        known.update(table["hosts"])
        seen = services.manager(layout, entry["manager"]).observe().get(name)
        if seen and seen["pid"]:  # any other reads its table when it starts
            run_as(layout.user, entry["reload"]["update"], UPDATE_SECONDS, f"updating {name}")
    return sorted(known)


def drain(command: list[str], user: str, timeout: float) -> Result:
    """Close a gateway's port, and wait for its streams."""
    try:
        run_as(user, [*command, str(timeout)], timeout + 5, "draining")
    except Exited as failure:
        raise HostError(tail(failure.output, 1)) from None
    return {}
