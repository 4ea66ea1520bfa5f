"""InfiniBand and RoCE ports, from sysfs."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Iterator

from ..core.disk import text_or_empty
from . import kernel
from .kernel import attribute, count_in

if TYPE_CHECKING:
    from ..protocol import platform

NET = Path("/sys/class/net")
DEVICES = Path("/dev/infiniband")
SWITCH_MANAGEMENT_GBPS = 100
ROUTES = Path("/proc/net/route")
ERRORS = (
    *("link_downed", "link_error_recovery", "symbol_error", "port_rcv_errors"),
    *("local_link_integrity_errors", "excessive_buffer_overrun_errors"),
)
# Soft-RoCE has only the last two.
TRAFFIC = ("counters/port_xmit_packets", "counters/port_rcv_packets", "hw_counters/sent_pkts", "hw_counters/rcvd_pkts")


def _with_lower(interface: str) -> Iterator[str]:
    """It, and what a bond, a bridge or a VLAN of that name is made of."""
    yield interface
    for link in (NET / interface).glob("lower_*"):
        yield from _with_lower(link.name.partition("_")[2])


def _default_interfaces() -> set[str]:
    """The rails of a RoCE fabric may have default routes too, of a higher metric."""
    rows = [line.split() for line in text_or_empty(ROUTES).splitlines()[1:]]
    defaults = [(int(row[6]), row[0]) for row in rows if row[1] == row[7] == "00000000"]
    return set(_with_lower(min(defaults)[1])) if defaults else set()


def _interfaces(adapter: Path, port: Path) -> set[str]:
    named = attribute(port / "gid_attrs/ndevs/0") or attribute(adapter / "parent")
    return {named} if named else {path.name for path in adapter.glob("device/net/*")}


def _manages_switches(adapter: Path, gbps: float) -> bool:
    """Without root its VPD does not tell. Those ports run at 100 Gb/s, and such a board's own at 400 or more."""
    return kernel.manages_switches(adapter) if os.geteuid() == 0 else gbps == SWITCH_MANAGEMENT_GBPS


def _role(adapter: Path, port: Path, link_layer: str, is_for_switches: bool) -> str | None:
    if (adapter / "device/physfn").exists():
        return "a virtual function"
    # A container sees all the machine's adapters, whether or not it was given them.
    nodes = (DEVICES / verbs.name for verbs in adapter.glob("device/infiniband_verbs/*"))
    if kernel.in_container() and not any(node.exists() for node in nodes):
        return "not given to this container"
    if link_layer == "Ethernet":
        return "for management" if _interfaces(adapter, port) & _default_interfaces() else None
    return "for managing the NVSwitches" if is_for_switches else None


def _port(adapter: Path, port: Path, has_switches: bool) -> platform.RdmaPort:
    link_layer, rate = attribute(port / "link_layer"), re.match(r"[\d.]+", attribute(port / "rate"))
    gbps = float(rate[0]) if rate else 0.0
    counts = {name: count_in(port / "counters" / name) for name in ERRORS}
    return {
        "device": adapter.name,
        "port": int(port.name),
        "board": attribute(adapter / "board_id") or attribute(adapter / "hca_type"),
        "firmware": attribute(adapter / "fw_ver"),
        "pci": kernel.address_of(adapter / "device"),
        "link_layer": link_layer,
        # As in "4: ACTIVE".
        "state": attribute(port / "state").rpartition(": ")[2],
        "physical_state": attribute(port / "phys_state").rpartition(": ")[2],
        "gbps": gbps,
        "role": _role(adapter, port, link_layer, has_switches and _manages_switches(adapter, gbps)),
        "has_traffic": any(count_in(port / name) for name in TRAFFIC),
        "errors": {name: count for name, count in counts.items() if count is not None},
    }


def ports() -> list[platform.RdmaPort]:
    adapters = sorted(kernel.INFINIBAND.glob("*"))
    switches = bool(adapters) and kernel.may_manage_switches(kernel.on_bus())
    return [_port(adapter, port, switches) for adapter in adapters for port in sorted(adapter.glob("ports/[0-9]*"))]
