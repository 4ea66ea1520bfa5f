"""Why a rate may be low, from what was read of the host."""

from collections.abc import Iterator, Sequence
from statistics import median

from gpufleet.agent.protocol.load import BurnIn, Machine, Sensors
from gpufleet.plan.model import HostPlan
from gpufleet.snapshot.hardware import Gpu
from gpufleet.snapshot.host import Snapshot
from gpufleet.snapshot.platform import fabric_ports
from gpufleet.validation.gpus import SLOWDOWNS
from gpufleet.validation.topology import Cause, device_of, lacks_peer_memory, redirecting_bridges

CLOCKS_SET, HEAT, POWER_SUPPLY = 0x2, 0x20 | 0x40, 0x8 | 0x80
LIKE_CLOCKS, FULL_LINK = 0.95, 0.6
COOLING, RESEAT = "Check its cooling.", "Reseat it and its riser, and check the slot's settings in the firmware."


def hottest(sensors: Sensors) -> int | None:
    return max(filter(None, (one["celsius"] for one in sensors["samples"])), default=None)


def _usual_mhz(sensors: Sensors | None) -> float:
    return median([one["mhz"] for one in sensors["samples"] if one["mhz"]] or [0]) if sensors else 0


def _siblings(gpu: Gpu, snapshot: Snapshot) -> list[Gpu]:
    return [other for other in snapshot.driver.gpus if other.name == gpu.name and other is not gpu]


def _of_clocks(gpu: Gpu, snapshot: Snapshot, burn: BurnIn, stage: str) -> Iterator[Cause]:
    sensors, name = burn["sensors"].get(gpu.uuid), f"GPU {gpu.index}"
    bits = sensors["slowdowns"].get(stage, 0) if sensors else 0
    limit, default = gpu.power_limits or (0, 0)
    if limit < default:
        fix = f"Restore it: nvidia-smi -pl {default} -i {gpu.index}"
        yield Cause(f"the power limit of {name} is lowered to {limit} of {default} W", fix)
    if sensors and bits & HEAT:
        yield Cause(f"heat slowed {name}" + f", at up to {hottest(sensors)} °C" * bool(hottest(sensors)), COOLING)
    elif bits & POWER_SUPPLY:
        reasons = " and ".join(text for bit, text in SLOWDOWNS.items() if bits & bit & POWER_SUPPLY)
        yield Cause(f"{name} was held back by {reasons}", "Check its power cables and the power supply.")
    own = _usual_mhz(sensors)
    usual = median(
        [mhz for one in _siblings(gpu, snapshot) if (mhz := _usual_mhz(burn["sensors"].get(one.uuid)))] or [0]
    )
    if bits & CLOCKS_SET or 0 < own < LIKE_CLOCKS * usual:
        clocks = f"{name} ran at {own:.0f} MHz, and its siblings at {usual:.0f}"
        fix = f"If its clocks were set, free them: nvidia-smi -rgc -i {gpu.index}"
        yield Cause(clocks if 0 < own < usual else f"the clocks of {name} are set lower", fix)


def _of_link(gpu: Gpu, snapshot: Snapshot, burn: BurnIn) -> Iterator[Cause]:
    sensors, name = burn["sensors"].get(gpu.uuid), f"GPU {gpu.index}"
    if sensors is None:
        return
    like = [sensors, *(burn["sensors"][one.uuid] for one in _siblings(gpu, snapshot) if one.uuid in burn["sensors"])]
    lanes = max([gpu.pcie_lanes[1] if gpu.pcie_lanes else 0, *(one["lanes"] or 0 for one in like)])
    if sensors["lanes"] and sensors["lanes"] < lanes:
        yield Cause(f"{name} had {sensors['lanes']} of {lanes} PCIe lanes under load", RESEAT)
    generation = max((one["generation"][1] for one in like if one["generation"]), default=0)
    if sensors["generation"] and sensors["generation"][0] < generation:
        yield Cause(f"{name} had PCIe generation {sensors['generation'][0]} of {generation} under load", RESEAT)
    if (replays := sensors["after"].get("PCIe replays", 0) - sensors["before"].get("PCIe replays", 0)) > 0:
        yield Cause(f"the link of {name} had {replays} PCIe replays", RESEAT)


def _of_numa(gpu: Gpu, snapshot: Snapshot, burn: BurnIn) -> Iterator[Cause]:
    node, nodes = device_of(gpu, snapshot).numa_node, snapshot.platform.numa_nodes
    if len(nodes) < 2:
        return
    if node is None:
        fix = "Update the firmware. In a virtual machine, give the guest the host's NUMA topology."
        yield Cause(f"the kernel knows no NUMA node for GPU {gpu.index}, so its buffers may be far away", fix)
    elif not nodes.get(str(node)):
        yield Cause(f"the NUMA node {node} of GPU {gpu.index} has no memory", "Spread the memory over all sockets.")
    elif not burn["alone"].get(gpu.uuid, {}).get("is_bound"):
        fix = "Give the login the CPUs of every NUMA node."
        yield Cause(f"the test could not run on the NUMA node {node} of GPU {gpu.index}", fix)


def _of_peers(gpus: Sequence[Gpu], snapshot: Snapshot, burn: BurnIn) -> Iterator[Cause]:
    for gpu in gpus:
        if any(gpu.nvlinks) and not all(gpu.nvlinks):
            links = f"GPU {gpu.index} has {sum(gpu.nvlinks)} of {len(gpu.nvlinks)} NVLinks up"
            yield Cause(links, "Reset the GPUs, and check any bridge.")
    if all(gpu.on_nvswitch for gpu in gpus):
        return
    places = {burn["paired"].index(gpu.uuid) for gpu in gpus}
    if any(not one["direct"] and {one["source"], one["target"]} <= places for one in burn["pairs"].get("pairs", [])):
        yield Cause("the copies go through the host's memory", "Check the IOMMU, and `nvidia-smi topo -p2p r`.")
    yield from filter(None, [redirecting_bridges(snapshot, gpus)])
    for gpu in gpus:
        yield from _of_link(gpu, snapshot, burn)


def of_gpu_rate(name: str, gpus: Sequence[Gpu], snapshot: Snapshot, burn: BurnIn) -> Iterator[Cause]:
    if len(gpus) > 1:
        yield from _of_peers(gpus, snapshot, burn)
    elif name in ("host_to_device", "device_to_host"):
        yield from _of_link(gpus[0], snapshot, burn)
        yield from _of_numa(gpus[0], snapshot, burn)
    else:
        yield from _of_clocks(gpus[0], snapshot, burn, "together" if name == "matmul_sustained" else "alone")


def of_tcp(host: HostPlan, machine: Machine | None, rate: float) -> Iterator[Cause]:
    interface = host.snapshot.interfaces.get(host.ip or "", "") if host.snapshot else ""
    gbps = machine["gbps"].get(interface) if machine else None
    if gbps and 8 * rate > FULL_LINK * gbps:
        yield Cause(f"its interface {interface} runs at {gbps:g} Gb/s", "Check its cable and the switch's port.")


def of_rdma(snapshot: Snapshot, gpus: Sequence[Gpu], gpudirect: bool | None) -> Iterator[Cause]:
    ports = fabric_ports(snapshot.rdma) if gpus else []
    cable, fastest = "Reseat or replace its cable.", max((port.gbps for port in ports), default=0)
    for port in (port for port in snapshot.rdma if ports and not port.role and port.board == ports[0].board):
        lanes = snapshot.pci[port.pci].lanes if port.pci in snapshot.pci else None
        if not port.is_up and port.has_traffic:
            yield Cause(f"{port.name} is down", cable)
        elif port.is_up and port.gbps < fastest:
            yield Cause(f"{port.name} runs at {port.gbps:g} of {fastest:g} Gb/s", cable)
        elif port.is_up and lanes and lanes[0] < lanes[1]:
            yield Cause(f"{port.name} has {lanes[0]} of {lanes[1]} PCIe lanes", RESEAT)
    if ports:
        yield from filter(None, [redirecting_bridges(snapshot, gpus, [port.pci for port in ports if port.pci])])
    if ports and gpudirect is False:
        fix = "Check that each GPU has an adapter on its PCIe switch: nvidia-smi topo -m"
        yield lacks_peer_memory(snapshot) or Cause("NCCL did not use GPUDirect RDMA", fix)
