"""Judging a GPU's links against its siblings and the inventory. Many healthy machines have narrow ones by design."""

from collections.abc import Iterator
from typing import NamedTuple

from gpufleet.snapshot.hardware import Gpu
from gpufleet.snapshot.host import Snapshot


class Shortfall(NamedTuple):
    certain: bool
    has: int
    message: str
    """It follows the GPU's name."""


def _siblings(gpu: Gpu, gpus: list[Gpu]) -> list[Gpu]:
    """Return the working GPUs of its product, itself among them."""
    return [other for other in gpus if other.name == gpu.name and not other.error]


def _stands_out(own: int, all_: list[int]) -> bool:
    better = sum(other > own for other in all_)
    return better > 0 and (better == len(all_) - 1 or 2 * better > len(all_))


def pcie_shortfall(gpu: Gpu, gpus: list[Gpu], expected: int | None) -> Shortfall | None:
    lanes, possible = gpu.pcie_lanes or (0, 0)
    if not lanes:
        return None
    if expected is not None:
        return Shortfall(True, lanes, f"has {lanes} of {expected} PCIe lanes") if lanes < expected else None
    widths = [other.pcie_lanes[0] for other in _siblings(gpu, gpus) if other.pcie_lanes and other.pcie_lanes[0]]
    wider = sum(width > lanes for width in widths)
    # A desktop's slots differ by design. Servers, whose GPUs have ECC on or are many, give like GPUs like slots.
    certain = _stands_out(lanes, widths) and (gpu.ecc_errors is not None or wider >= 3)
    if lanes < possible:
        return Shortfall(certain, lanes, f"has {lanes} of {possible} PCIe lanes")
    return Shortfall(False, lanes, f"is in a slot of {lanes} PCIe lanes, and others have more") if certain else None


def _is_switched(gpu: Gpu, gpus: list[Gpu], snapshot: Snapshot) -> bool:
    if gpu.fabric or any(other.on_nvswitch for other in _siblings(gpu, gpus)):
        return True
    # A GPU with no NVLink may sit beside those that the switches join.
    return snapshot.nvidia.fabric_manager is not None and bool(gpu.nvlinks or not any(one.nvlinks for one in gpus))


def nvlink_shortfall(gpu: Gpu, gpus: list[Gpu], expected: int | None, snapshot: Snapshot) -> Shortfall | None:
    # As DCGM has it: MIG turns a GPU's links off, and NVML shows their far ends as down.
    if "nvlinks" in gpu.unread or any(other.mig for other in gpus):
        return None
    up, possible = sum(gpu.nvlinks), len(gpu.nvlinks)
    if expected is not None:
        return Shortfall(True, up, f"has {up} of {expected} NVLinks up") if up < expected else None
    switched = _is_switched(gpu, gpus, snapshot)
    if switched and not up and (possible or not snapshot.nvidia.in_container):  # a sandbox may not pass the query on
        return Shortfall(True, 0, f"has 0{f' of {possible}' * bool(possible)} NVLinks up, though NVSwitches join it")
    siblings = [other for other in _siblings(gpu, gpus) if "nvlinks" not in other.unread]
    linked = [other for other in siblings if any(other.nvlinks)]
    counts = [sum(other.nvlinks) for other in linked]
    message = f"has {up} of {max([possible, *counts])} NVLinks up"
    if not up:  # a bridge is optional, and joins two GPUs or four
        return Shortfall(len(linked) % 2 == 1, 0, message) if len(linked) > 2 else None
    if up < max(counts):  # a part of a larger board, as a virtual machine gets, may be uneven
        return Shortfall(switched or _stands_out(up, counts) or any(all(one.nvlinks) for one in linked), up, message)
    return Shortfall(False, up, message) if switched and up < possible else None


def fabric_shortfalls(gpu: Gpu) -> Iterator[Shortfall]:
    if gpu.fabric and gpu.fabric.health in ("unhealthy", "limited"):
        yield Shortfall(gpu.fabric.health == "unhealthy", 0, f"reports its NVLink fabric as {gpu.fabric.health}")
