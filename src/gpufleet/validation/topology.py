"""What lies between a host's GPUs, and between them and its adapters."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpufleet.snapshot.hardware import Gpu
from gpufleet.snapshot.host import Snapshot
from gpufleet.snapshot.platform import PciDevice, bus_address


class Cause(NamedTuple):
    message: str
    fix: str


def device_of(gpu: Gpu, snapshot: Snapshot) -> PciDevice:
    return snapshot.pci.get(bus_address(gpu.pci), PciDevice())


def way_between(one: PciDevice, other: PciDevice) -> str:
    """Name the farthest thing that traffic between two devices crosses."""
    shared = len(set(one.above) & set(other.above))
    if shared > 1:  # a root port, and a switch's upstream port
        return "a PCIe switch" if shared + 1 == len(one.above) == len(other.above) else "PCIe switches"
    return "the CPU" if one.numa_node == other.numa_node else "two NUMA nodes"


def way_of_gpus(one: Gpu, other: Gpu, snapshot: Snapshot, nvlinked: Mapping[str, Mapping[str, int]]) -> str:
    if one.on_nvswitch and other.on_nvswitch:
        return "NVSwitch"
    if links := nvlinked.get(one.uuid, {}).get(other.uuid):
        return f"{links} NVLink{'s' * (links > 1)}"
    return way_between(device_of(one, snapshot), device_of(other, snapshot))


def redirecting_bridges(snapshot: Snapshot, gpus: Iterable[Gpu], adapters: Iterable[str] = ()) -> Cause | None:
    """ACS matters only on a switch that two of those devices share. A virtual machine cannot do without it."""
    ends = [*(device_of(gpu, snapshot) for gpu in gpus), *(snapshot.pci.get(one, PciDevice()) for one in adapters)]
    roots = [end.above[0] for end in ends if end.above]
    on_the_way = {bridge for end in ends if end.above and roots.count(end.above[0]) > 1 for bridge in end.above}
    bridges = sorted(bridge for bridge, device in snapshot.pci.items() if device.redirects and bridge in on_the_way)
    if not bridges or snapshot.platform.virtual:
        return None
    named = ", ".join(bridges[:4]) + f" and {len(bridges) - 4} more" * (len(bridges) > 4)
    fix = f"Turn ACS off in the firmware, or at each boot on each bridge: setpci -s {bridges[0]} ECAP_ACS+6.w=0"
    return Cause(f"ACS is on at {named}, which sends traffic between peers through the CPU", fix)


def lacks_peer_memory(snapshot: Snapshot) -> Cause | None:
    if snapshot.platform.peer_memory:
        return None
    fix = "Load it, now and at each boot: modprobe nvidia-peermem. Or take NVIDIA's open modules, on Linux from 5.12."
    return Cause("nvidia-peermem is not loaded and there is no DMA-BUF, so RDMA goes through the host's memory", fix)
