"""Watches over a burn-in: it samples the GPUs, tells the progress, and stops the load when that must end.

Its socket has no file. It admits one burn-in to a host, and each call on it shows that the control machine is there.
"""

from __future__ import annotations

import json
import os
import socket
import struct
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, cast

from ..core.common import HostError
from ..core.lease import caller_is_gone
from ..probe.sensors import Recorder

if TYPE_CHECKING:
    from ..protocol.load import Progress

ADDRESS = "\0gpufleet-burn-in"
CALL_SECONDS = 5
# The driver may show a process of ours, and its memory, for a while after its end.
REST_SECONDS = 10
CREDENTIALS = struct.Struct("iII")


def _is_ours(connection: socket.socket) -> bool:
    _, uid, _ = CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size))
    return bool(uid == os.geteuid())


def progress() -> Progress | None:
    """Ask the burn-in of this host how far it is, which also lets it go on."""
    with suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(CALL_SECONDS)
        connection.connect(ADDRESS)
        if _is_ours(connection):
            return cast("Progress", json.loads(connection.recv(4096)))
    return None


class Monitor:
    def __init__(self, interval: float, patience: float) -> None:
        self.interval, self.patience = interval, patience
        self.recorders: dict[str, Recorder] = {}
        self.stopped: str | None = None
        self.heard = time.monotonic()
        self.begin("starting", "", [])
        self.listener = socket.socket(socket.AF_UNIX)
        try:
            self.listener.bind(ADDRESS)
        except OSError:
            raise HostError("another burn-in runs on the host", "Wait for it. `ss -xlp` names its process.") from None
        self.listener.listen()
        threading.Thread(target=self._answer, daemon=True).start()

    def begin(self, doing: str, stage: str, uuids: list[str], seconds: float = 0) -> None:
        self.doing, self.stage, self.loaded, self.seconds, self.began = doing, stage, uuids, seconds, time.monotonic()

    def follow(self, uuid: str, recorder: Recorder) -> None:
        """In a thread of its own, since a call to a sick GPU can hang."""
        self.recorders[uuid] = recorder
        threading.Thread(target=self._sample, args=(uuid, recorder), daemon=True).start()

    def stop(self, reason: str) -> None:
        self.stopped = self.stopped or reason

    def go_on(self) -> None:
        """Raise if the load must end."""
        if caller_is_gone() or time.monotonic() - self.heard > self.patience:
            self.stop("the control machine was lost")
        if self.stopped:
            raise HostError(self.stopped)

    def _sample(self, uuid: str, recorder: Recorder) -> None:
        seen, loaded_at = 0, None
        while not self.stopped:
            recorder.sample(self.stage if uuid in self.loaded else "", time.monotonic() - self.began)
            loaded_at = time.monotonic() if uuid in self.loaded else loaded_at
            stranger = recorder.stranger(is_ours=loaded_at is not None and time.monotonic() - loaded_at < REST_SECONDS)
            seen = seen + 1 if stranger else 0
            if seen > 2:
                self.stop(f"{stranger} began to use the GPU {uuid}")
            time.sleep(self.interval)

    def _answer(self) -> None:
        while True:
            with suppress(OSError), self.listener.accept()[0] as connection:
                if _is_ours(connection):
                    self.heard = time.monotonic()
                    done = min(self.heard - self.began, self.seconds)
                    share = f", {100 * done / self.seconds:.0f}% of {self.seconds / 60:g} min" if self.seconds else ""
                    hottest = max(filter(None, (one.celsius for one in list(self.recorders.values()))), default=None)
                    told: Progress = {"stage": self.doing + share, "celsius": hottest}
                    connection.sendall(json.dumps(told).encode())
