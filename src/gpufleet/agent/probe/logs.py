"""The logs that a diagnosis reads."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..core import systemd, trust
from ..core.common import START_LINE, HostError
from ..core.disk import read_text
from ..core.layout import Layout
from . import kernel_log, services

if TYPE_CHECKING:
    from ..protocol import readings

LINES = 3000
BYTES = 1 << 20


def of_services(layout: Layout, names: list[str]) -> dict[str, str]:
    """Each one's last two runs, since in a crash loop the last may only have begun."""
    texts = services.logs(layout, names, LINES)
    return {name: "".join(re.split(f"(?m)^(?=.*{START_LINE})", text)[-2:])[-BYTES:] for name, text in texts.items()}


def _of_process(pid: int) -> str | None:
    """Read the log of a service that gpufleet did not start: the file of its errors, or its unit's journal."""
    with suppress(OSError), trust.opened(f"/proc/{pid}/fd/2") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - BYTES))
        return (file.read(BYTES) or b"").decode(errors="replace")
    units = re.findall(r"([^/\n]+\.service)$", read_text(Path(f"/proc/{pid}/cgroup")) or "", re.MULTILINE)
    if units and units[0] not in ("ssh.service", "sshd.service"):
        with suppress(HostError):
            return systemd.journal(units[0], LINES) or None
    return None


def of_host(layout: Layout, names: list[str], pids: dict[str, int]) -> readings.Logs:
    """Read the logs of those services of ours, of those other processes, and of the kernel."""
    found = of_services(layout, names) if names else {}
    unread = dict.fromkeys(set(names) - set(found), "it is not deployed")
    for name, pid in pids.items():
        text = _of_process(pid)
        if text is None:
            unread[name] = "it writes to no file or journal that can be read"
        else:
            found[name] = text
    try:
        found["the kernel"] = kernel_log.since_driver_load(kernel_log.read())[-8 * BYTES :]
    except HostError as failure:
        unread["the kernel"] = failure.message
    return {"logs": found, "unread": unread}
