"""The processes on a GPU. Drivers disagree on the size of NVML's record of one, so each size is tried."""

from __future__ import annotations

import ctypes
import struct
from typing import Dict, Optional

from . import nvml

# 535.43 to 535.98 have 32 bytes under the names that have 24 in all others. Drivers before 460 have 16.
RECORD_BYTES = (24, 32, 16)
MOST_PROCESSES = 1024
PID_MAX_LIMIT = 1 << 22
NOT_AVAILABLE = (1 << 64) - 1

# By pid. WSL and some virtual GPUs do not tell the amount.
Mebibytes = Dict[int, Optional[int]]


def _records(buffer: bytes, count: int) -> list[tuple[int, int]]:
    """Unpack each pid and its bytes. With the wrong size, the second record's pid is 0 or the id of no MIG instance."""
    readings = [[struct.unpack_from("IQ", buffer, size * number) for number in range(count)] for size in RECORD_BYTES]
    return next((found for found in readings if all(0 < pid <= PID_MAX_LIMIT for pid, _ in found)), readings[0])


def running(device: nvml.Device, kind: str) -> Mebibytes | None:
    """`kind` is Compute or Graphics. None where the driver does not list them."""
    for suffix in ("_v3", "_v2", ""):
        query = getattr(nvml.library(), f"nvmlDeviceGet{kind}RunningProcesses{suffix}", None)
        count, buffer = ctypes.c_uint(MOST_PROCESSES), ctypes.create_string_buffer(MOST_PROCESSES * max(RECORD_BYTES))
        if query and query(device, ctypes.byref(count), buffer) == 0:
            found: Mebibytes = {}
            for pid, used in _records(buffer.raw, count.value):  # one for each context, in some containers
                found[pid] = None if used == NOT_AVAILABLE else (found.get(pid) or 0) + (used >> 20)
            return found
    return None
