"""The host's own memory and clock, and whether its kernel lets adapters reach GPUs."""

from __future__ import annotations

import ctypes
import os
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.disk import text_or_empty
from .kernel import attribute, count_in, cpu_flags

if TYPE_CHECKING:
    from ..protocol import platform

NODES = Path("/sys/devices/system/node")
EDAC = Path("/sys/devices/system/edac/mc")
# Where NCCL looks for a module that does it.
PEER_MEMORY = (
    "/sys/module/nvidia_peermem/version",
    "/sys/kernel/mm/memory_peers/nv_mem/version",
    "/sys/kernel/mm/memory_peers/nv_mem_nc/version",
)
FIRST_WITH_DMA_BUF = (5, 12)
# adjtimex(2). Its struct takes 208 bytes, and with no mode set it only reads.
TIMEX_BYTES, TIME_ERROR = 256, 5


def _peer_memory() -> str | None:
    if any(map(os.path.exists, PEER_MEMORY)):
        return "nvidia-peermem"
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    is_open = "Open Kernel Module" in text_or_empty("/proc/driver/nvidia/version")
    return "DMA-BUF" if is_open and release >= FIRST_WITH_DMA_BUF else None


def _memory_errors(controller: Path) -> platform.MemoryErrors:
    corrected, uncorrected = (count_in(controller / f"{kind}_count") or 0 for kind in ("ce", "ue"))
    counts = sorted(controller.glob("*/dimm_[cu]e_count")) if corrected or uncorrected else []
    labels = {attribute(path.with_name("dimm_label")) for path in counts if count_in(path)}
    return {
        "controller": controller.name,
        "corrected": corrected,
        "uncorrected": uncorrected,
        "modules": sorted(filter(None, labels)),
    }


def _has_memory(node: Path) -> bool:
    return not re.search(r"MemTotal: +0 kB", text_or_empty(node / "meminfo"))


def read() -> platform.Platform:
    return {
        "virtual": "hypervisor" in cpu_flags(),
        "numa_nodes": {node.name[4:]: _has_memory(node) for node in NODES.glob("node[0-9]*")},
        "peer_memory": _peer_memory(),
        "memory_errors": [_memory_errors(controller) for controller in sorted(EDAC.glob("mc[0-9]*"))],
    }


def clock(began: float) -> platform.Clock:
    state = ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(TIMEX_BYTES))
    return {"began": began, "ended": time.time(), "synchronized": None if state < 0 else state != TIME_ERROR}
