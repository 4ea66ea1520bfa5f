"""What an acceptance report says of the machine: its serial numbers, firmware and parts."""

from __future__ import annotations

import os
import re
import struct
from collections import Counter
from contextlib import suppress
from ctypes import byref
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterator

from ..core.common import at_once, human_size
from ..core.disk import text_or_empty
from . import kernel, nvml, rdma
from .gpus import optional
from .kernel import attribute, count_in

if TYPE_CHECKING:
    from ..protocol import load

DMI = Path("/sys/class/dmi/id")
SMBIOS = Path("/sys/firmware/dmi/entries")
BLOCK = Path("/sys/block")
CPUS = Path("/proc/cpuinfo")
# SMBIOS's Memory Device, as far as its extended size.
MODULE = struct.Struct("<xB10xH2xB4xHBBxBxI")
UNKNOWN_SIZE, EXTENDED_SIZE, IN_KIB = 0xFFFF, 0x7FFF, 0x8000


def _dmi(*names: str) -> str:
    return " ".join(filter(None, (attribute(DMI / name) for name in names)))


def cpu() -> str:
    text = text_or_empty(CPUS)
    models = re.findall(r"(?m)^model name\s*: (.*)", text)
    sockets = re.findall(r"(?m)^physical id\s*: (.*)", text)
    cores = set(zip(sockets, re.findall(r"(?m)^core id\s*: (.*)", text)))
    return f"{len(set(sockets)) or 1} x {models[0]}, {len(cores)} cores, {len(models)} threads" if models else ""


def _system() -> dict[str, str]:
    release = kernel.os_release().get("PRETTY_NAME", os.uname().sysname)
    return {
        "Model": _dmi("sys_vendor", "product_name"),
        "Serial number": _dmi("product_serial"),
        "Board": _dmi("board_vendor", "board_name"),
        "Board's serial number": _dmi("board_serial"),
        "BIOS": _dmi("bios_vendor", "bios_version", "bios_date"),
        "CPU": cpu(),
        "Memory": f"{kernel.memory()['total'] / 2**30:.0f} GiB",
        "System": f"{release}, kernel {os.uname().release}",
    }


def _modules() -> Iterator[dict[str, str]]:
    """Only root may read them."""
    for path in sorted(SMBIOS.glob("17-*/raw"), key=lambda path: int(path.parent.name[3:])):
        with suppress(OSError, struct.error, IndexError):
            raw = path.read_bytes()
            length, size, slot, speed, maker, serial, part, extended = MODULE.unpack_from(
                raw[: raw[1]].ljust(MODULE.size, b"\0")
            )
            texts = ["", *(text.decode(errors="replace").strip() for text in raw[length:].split(b"\0"))]
            mib = extended if size == EXTENDED_SIZE else (size - IN_KIB) / 1024 if size & IN_KIB else size
            if size:
                yield {
                    "Slot": texts[slot],
                    "Size": f"{mib / 1024:g} GiB" if size != UNKNOWN_SIZE else "",
                    "Speed": f"{speed} MT/s" if speed else "",
                    "Part": f"{texts[maker]} {texts[part]}".strip(),
                    "Serial number": texts[serial],
                }


def _first(folder: Path, *names: str) -> str:
    return next(filter(None, (attribute(folder / name) for name in names)), "")


def _disks() -> Iterator[dict[str, str]]:
    for disk in (disk for disk in sorted(BLOCK.glob("*")) if (disk / "device").exists()):
        if (sectors := count_in(disk / "size")) and not count_in(disk / "hidden"):
            yield {
                "Name": disk.name,
                "Model": attribute(disk / "device/model"),
                "Size": human_size(512 * sectors),
                "Firmware": _first(disk, "device/firmware_rev", "device/rev"),
                "Serial number": _first(disk, "device/serial", "serial", "device/wwid"),
            }


def _interfaces() -> Iterator[dict[str, str]]:
    for interface in (one for one in sorted(rdma.NET.glob("*")) if (one / "device").exists()):
        speed = count_in(interface / "speed")
        yield {
            "Name": interface.name,
            "Driver": (interface / "device/driver").resolve().name,
            "PCI": kernel.address_of(interface / "device") or "",
            "Address": attribute(interface / "address"),
            "State": attribute(interface / "operstate"),
            "Speed": f"{speed / 1000:g} Gb/s" if speed else "",
            "MTU": attribute(interface / "mtu"),
        }


def _adapters() -> Iterator[dict[str, str]]:
    for port in rdma.ports():
        yield {
            "Name": f"{port['device']}/{port['port']}",
            "Board": port["board"],
            "Firmware": port["firmware"],
            "GUID": attribute(kernel.INFINIBAND / port["device"] / "node_guid"),
            "PCI": port["pci"] or "",
            "Link": f"{port['link_layer']}, {port['state']}, {port['gbps']:g} Gb/s",
        }


def _address(function: str, device: nvml.Device, *arguments: int) -> tuple[int, int, int] | None:
    info = nvml.PciInfo()
    with suppress(nvml.NvmlError):
        nvml.call(function, device, *arguments, byref(info))
        return info.domain, info.bus, info.device
    return None


def _nvlinks(devices: dict[str, nvml.Device]) -> dict[str, dict[str, int]]:
    """On a board without switches, as a DGX-1, some pairs have two links and some one."""
    at = {place: uuid for uuid, device in devices.items() if (place := _address("nvmlDeviceGetPciInfo_v3", device))}
    far_end = partial(_address, "nvmlDeviceGetNvLinkRemotePciInfo_v2")
    ends = {uuid: [far_end(one, link) for link in range(nvml.NVLINK_MAX_LINKS)] for uuid, one in devices.items()}
    return {uuid: dict(Counter(at[end] for end in own if end and end in at)) for uuid, own in ends.items()}


def _gpus(uuids: list[str]) -> tuple[dict[str, dict[str, str]], dict[str, dict[str, int]]]:
    nvml.call("nvmlInitWithFlags", 0)
    handles = {uuid: optional(partial(nvml.device_with, uuid), None) for uuid in uuids}
    devices = {uuid: device for uuid, device in handles.items() if device}
    queries: dict[str, Callable[[nvml.Device], str]] = {
        "Serial number": partial(nvml.text, "nvmlDeviceGetSerial", nvml.DEVICE_SERIAL_BUFFER_SIZE),
        "Part": partial(nvml.text, "nvmlDeviceGetBoardPartNumber", nvml.DEVICE_PART_NUMBER_BUFFER_SIZE),
        "PCIe generation": lambda device: str(nvml.number("nvmlDeviceGetMaxPcieLinkGeneration", device)),
    }

    facts = {
        uuid: {name: optional(partial(query, device), "") for name, query in queries.items()}
        for uuid, device in devices.items()
    }
    return facts, _nvlinks(devices)


def describe(uuids: list[str], timeout: float) -> load.Machine:
    """A GPU on which NVML hangs costs only the GPUs' part."""
    gpus, nvlinked = at_once({"": lambda: _gpus(uuids)} if uuids else {}, timeout)[0].get("", ({}, {}))
    parts = {"Memory modules": _modules, "Disks": _disks, "Network interfaces": _interfaces, "RDMA ports": _adapters}
    rows = {title: list(read()) for title, read in parts.items()}
    gbps = {one.name: speed / 1000 for one in rdma.NET.glob("*") if (speed := count_in(one / "speed"))}
    return {"system": _system(), "parts": rows, "gpus": gpus, "gbps": gbps, "nvlinked": nvlinked}
