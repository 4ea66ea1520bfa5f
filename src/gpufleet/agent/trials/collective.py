"""All-reduces: among this host's GPUs, and this host's part of one across hosts.

A collective that hangs looks the same on every host. So each on which it fails then calls the others on a plain TCP
port, which tells whose link is at fault.
"""

from __future__ import annotations

import socket
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, cast

from ..core.common import HostError, Watch
from ..probe.runtime import run_as_service
from .compute import devices, only

if TYPE_CHECKING:
    from ..protocol.load import Reduction
    from ..protocol.results import HostRank, Interpreter, Ranks

CALL_SECONDS = 3
LINK_SECONDS = 8
EXIT_SECONDS = 10
# What the trial needs beyond the all-reduce's own time.
SPARE_SECONDS = EXIT_SECONDS + 2 * LINK_SECONDS


def _dial(address: str, port: int, reached: set[str]) -> None:
    deadline = time.monotonic() + LINK_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((address, port), CALL_SECONDS):
            reached.add(address)
            return
        time.sleep(0.5)


def _url(address: str, port: int) -> str:
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


def timed_pair(
    runtime: Interpreter,
    uuids: list[str],
    leader: tuple[str, int],
    is_leader: bool,
    env: dict[str, str],
    most_bytes: int,
    window: float,
    timeout: float,
    watch: Watch = None,
) -> Reduction:
    """Take part in a timed all-reduce of two hosts, with a rank for each GPU, or else one on the CPU."""
    own = devices(uuids) or ["cpu"]
    arguments = {"devices": own, "seconds": timeout - EXIT_SECONDS, "most_bytes": most_bytes, "window": window}
    arguments.update(first=0 if is_leader else len(own), size=2 * len(own), url=_url(*leader))
    # Between two hosts, only the ring's bus bandwidth is that of the adapters.
    env = {**env, **only(uuids), "NCCL_ALGO": "Ring"}
    return cast("Reduction", run_as_service(runtime, "all_reduce", arguments, timeout, env, watch))


def within_host(runtime: Interpreter, uuids: list[str], timeout: float) -> Ranks:
    """One rank a GPU, each of which sees them all, as a service's do. `ranks` says how far each got."""
    arguments = {"devices": devices(uuids), "seconds": timeout - EXIT_SECONDS}
    return cast("Ranks", run_as_service(runtime, "all_reduce", arguments, timeout, only(uuids)))


def all_reduce(
    runtime: Interpreter,
    rank: int,
    addresses: list[str],
    ports: list[int],
    uuid: str | None,
    env: dict[str, str],
    timeout: float,
) -> HostRank:
    """Take part as one rank of an all-reduce across hosts."""
    own, first = addresses[rank], addresses[0]
    store_port, link_port = ports
    family = socket.AF_INET6 if ":" in own else socket.AF_INET
    arguments = {
        "devices": ["cuda:0" if uuid else "cpu"],
        "seconds": timeout - SPARE_SECONDS,
        "first": rank,
        "size": len(addresses),
        "url": _url(first, store_port),
    }
    reached = {own}
    # The kernel completes each call from the backlog, so nothing needs to accept.
    with socket.create_server((own, link_port), family=family, backlog=len(addresses) + 16):
        others_are_done = time.monotonic() + timeout
        seconds, env = timeout - 2 * LINK_SECONDS, {**env, **only([uuid] if uuid else [])}
        try:
            own_rank = run_as_service(runtime, "all_reduce", arguments, seconds, env)["ranks"][0]
        except HostError as failure:
            own_rank = {"stage": "start", "fault": failure.message, "stuck": False}
        result = cast("HostRank", own_rank)
        if result["stage"] == "sum":
            return {**result, "unreached": []}
        for address in set(addresses) - reached:
            threading.Thread(target=_dial, args=(address, link_port, reached), daemon=True).start()
        time.sleep(max(0, others_are_done - time.monotonic()))
    return {**result, "unreached": [rank for rank, address in enumerate(addresses) if address not in reached]}
