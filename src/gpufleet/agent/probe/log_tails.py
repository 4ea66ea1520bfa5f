"""The services' logs for a reader: their ends, and then whatever is new."""

from __future__ import annotations

import re
import time
from typing import TYPE_CHECKING

from ..core.layout import Layout
from . import services

if TYPE_CHECKING:
    from ..protocol.readings import LogTail

WAIT_SECONDS = 20
POLL_SECONDS = 1
# An idle FastChat worker logs 1,500 heartbeats an hour.
SEARCHED_LINES = 20_000
# FastChat's heartbeats, and the polls of gateways, Prometheus and gpufleet. One that has failed is news, and stays.
_POLLED = "health|metrics|ping|receive_heart_beat|list_models|worker_get_status|test_connection|gpufleet/\\w+"
HEARTBEAT = re.compile(
    rf"""\| INFO \| \w+ \| (Send|Receive) heart beat\. |\b(GET|POST|HEAD) /({_POLLED})(\?\S*)? \S+ 200\b"""
)


def after(layout: Layout, cursors: dict[str, str | None], lines: int, heartbeats: bool) -> dict[str, LogTail]:
    """What each service has logged since its cursor or, without one, its last `lines`. It waits a while for news."""
    seen = services.observe(layout)
    is_first = None in cursors.values()
    tails: dict[str, LogTail] = {name: {"lines": [], "cursor": cursor or ""} for name, cursor in cursors.items()}
    deadline = time.monotonic() + WAIT_SECONDS
    while True:
        time.sleep(0 if is_first else POLL_SECONDS)
        for name in (name for name in tails if name in seen):
            holder, most = services.manager(layout, seen[name]["manager"]), lines + SEARCHED_LINES * (not heartbeats)
            text, cursor = holder.log_after(name, tails[name]["cursor"], most if is_first else SEARCHED_LINES)
            shown = [line for line in text.splitlines() if heartbeats or not HEARTBEAT.search(line)]
            tails[name] = {"lines": shown[-lines:] if is_first else shown, "cursor": cursor}
        if is_first or time.monotonic() > deadline or any(tail["lines"] for tail in tails.values()):
            return tails
