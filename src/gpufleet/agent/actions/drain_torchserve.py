"""Closing TorchServe to new requests, and waiting until it has answered those that it has."""

from __future__ import annotations

import http.client
import time
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from ..core.common import HostError
from ..trials.torchserve import CALL_SECONDS, Client
from ..trials.web import parse

if TYPE_CHECKING:
    from ..protocol.results import Result

# Also the time that the last answer gets to leave: TorchServe resets its connections when it stops.
POLL_SECONDS = 0.5
# TorchServe stays closed while the connection that asked is open. That must last until it is stopped, which may be long
# after its own drain, and must end if this step is killed.
_held: list[http.client.HTTPConnection] = []


def drain(management: str, key_file: str | None, timeout: float) -> Result:
    """The route is that of launchers/ManagedModelServer.java."""
    client, address = Client(management, key_file), urlsplit(management)
    connection = http.client.HTTPConnection(address.hostname or "", address.port, timeout=CALL_SECONDS)
    _held.append(connection)
    deadline, was_idle = time.monotonic() + timeout, False
    while True:
        headers = {"Authorization": f"Bearer {client.key('management')}"}
        try:
            connection.request("POST", "/gpufleet/drain", headers=headers)
            response = connection.getresponse()
            left = parse(management, response.status, response.read().decode(errors="replace"))["requests"]
        except (OSError, http.client.HTTPException) as error:
            raise HostError(f"{address.netloc} does not answer ({type(error).__name__})") from None
        if was_idle and not left:
            return {}
        if left and time.monotonic() > deadline:
            raise HostError(f"it still has requests after {timeout:.0f} s (`drain_timeout`)")
        was_idle = not left
        time.sleep(POLL_SECONDS)
