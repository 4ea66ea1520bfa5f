"""Taking a FastChat worker out of its controller's rotation, and waiting until it is idle."""

from __future__ import annotations

import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.common import HostError
from ..trials.web import CALL_SECONDS, fetch, parse

if TYPE_CHECKING:
    from ..protocol.results import Result

# A request that the controller has just sent its way is not in its queue until the API has counted its tokens.
QUIET_SECONDS = 2
SILENT_CALLS = 3


def worker(url: str, controller_url: str, flag: str, timeout: float) -> Result:
    """While `flag` is fresh the worker reports no models, so that a refresh of the registry does not put it back."""
    status = {"model_names": [], "speed": 1, "queue_length": 0}
    goodbye = {"worker_name": url, "check_heart_beat": True, "worker_status": status}
    deadline, silent = time.monotonic() + timeout, 0
    idle_since: float | None = None
    while True:
        with suppress(OSError):  # on a full disk, only a refresh would put it back
            Path(flag).touch()
        with suppress(HostError):  # without its controller it gets no requests
            fetch(f"{controller_url}/register_worker", CALL_SECONDS, "POST", goodbye)
        try:
            queued = parse(url, *fetch(f"{url}/worker_get_status", CALL_SECONDS, "POST"))["queue_length"]
        except HostError:
            silent, idle_since = silent + 1, None
            if silent == SILENT_CALLS:
                raise
        else:
            silent, idle_since = 0, None if queued else idle_since or time.monotonic()
        if idle_since and time.monotonic() - idle_since >= QUIET_SECONDS:
            return {}
        if time.monotonic() > deadline:
            raise HostError(f"it still has requests after {timeout:.0f} s (`drain_timeout`)")
        time.sleep(0.2)
