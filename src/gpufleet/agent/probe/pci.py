"""The ways from the CPU to the GPUs and the RDMA adapters: their bridges, error counters and ACS."""

from __future__ import annotations

import re
import struct
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.disk import text_or_empty
from . import kernel
from .kernel import count_in

if TYPE_CHECKING:
    from ..protocol import platform

# As in the kernel's pci_regs.h.
FIRST_EXTENDED, MOST_EXTENDED, ACS, ACS_CONTROL = 0x100, 480, 0x0D, 6
REQUEST_REDIRECT, COMPLETION_REDIRECT = 0x4, 0x8


def _redirects(bridge: Path) -> bool | None:
    """Only root may read more than the first 64 bytes of a device's configuration."""
    try:
        with open(bridge / "config", "rb", buffering=0) as config:
            place = FIRST_EXTENDED if config.seek(0, 2) > FIRST_EXTENDED else 0
            for _ in range(MOST_EXTENDED):
                if place < FIRST_EXTENDED:
                    break
                config.seek(place)
                header, control = struct.unpack(f"<I{ACS_CONTROL - 4}xH", config.read(ACS_CONTROL + 2))
                if header & 0xFFFF == ACS:
                    return bool(control & (REQUEST_REDIRECT | COMPLETION_REDIRECT))
                place = header >> 20 & 0xFFC if header != 0xFFFFFFFF else 0
    except (OSError, struct.error):
        return None
    return False


def _errors(device: Path) -> dict[str, int]:
    texts = {kind: text_or_empty(device / f"aer_dev_{kind}") for kind in ("correctable", "nonfatal", "fatal")}
    totals = {kind: re.search(r"(?m)^TOTAL_ERR_\w+ (\d+)", text) for kind, text in texts.items()}
    return {kind: int(total[1]) for kind, total in totals.items() if total}


def _above(device: Path) -> list[str]:
    return [name for name in device.resolve().parts[:-1] if kernel.ADDRESS.fullmatch(name)]


def devices() -> dict[str, platform.PciDevice]:
    adapters = set(filter(None, map(kernel.address_of, kernel.INFINIBAND.glob("*/device"))))
    ends = adapters.union(kernel.gpus_on(kernel.on_bus()))
    found: dict[str, platform.PciDevice] = {}
    for address in sorted(ends.union(*(_above(kernel.PCI / end) for end in ends))):
        device = kernel.PCI / address
        above = _above(device)
        lanes = [count_in(device / f"{which}_link_width") for which in ("current", "max") if address in adapters]
        found[address] = {
            "above": above,
            "numa_node": count_in(device / "numa_node"),
            "lanes": (lanes[0], lanes[1]) if lanes and lanes[0] and lanes[1] else None,
            "errors": _errors(device),
            # What reaches a root port goes through the CPU in any case.
            "redirects": _redirects(device) if above and address not in ends else False,
        }
    return found
