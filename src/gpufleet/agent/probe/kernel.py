"""What the kernel tells of the machine and its NVIDIA hardware."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..core import processes, systemd
from ..core.common import HostError, run
from ..core.disk import text_or_empty

if TYPE_CHECKING:
    from ..protocol import readings

SECONDS = 10
NVIDIA = "0x10de"
PCI = Path("/sys/bus/pci/devices")
INFINIBAND = Path("/sys/class/infiniband")
VGA, HEADLESS, BRIDGE = "0x0300", "0x0302", "0x0680"
ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
VPD_BYTES = 4096
# The first PCI device id of each generation.
MAXWELL, TURING, BLACKWELL = 0x1340, 0x1E00, 0x2900


def attribute(path: Path) -> str:
    """Read a file of sysfs. Many give an error where the device has no value."""
    return text_or_empty(path).strip()


def count_in(path: Path) -> int | None:
    text = attribute(path)
    return int(text) if text.isdigit() else None


def address_of(device: Path) -> str | None:
    """Return the PCI address that a link in sysfs leads to."""
    name = device.resolve().name
    return name if ADDRESS.fullmatch(name) else None


def os_release() -> dict[str, str]:
    return dict(re.findall(r"""(?m)^(\w+)=["']?([^"'\n]*)""", text_or_empty("/etc/os-release")))


def cpu_flags() -> list[str]:
    """The first CPU is enough, and there may be hundreds."""
    with suppress(FileNotFoundError), open("/proc/cpuinfo", errors="replace") as file:
        return next((line for line in file if line.startswith("flags")), "").partition(":")[2].split()
    return []


def memory() -> readings.Space:
    rows = [line.split() for line in text_or_empty("/proc/meminfo").splitlines()]
    sizes = {row[0].rstrip(":"): int(row[1]) << 10 for row in rows if row[2:] == ["kB"]}
    total, available = sizes["MemTotal"], sizes.get("MemAvailable", sizes["MemFree"])
    limit = text_or_empty("/sys/fs/cgroup/memory.max").strip()  # a container's; the machine's own root has none
    anonymous = limit.isdigit() and re.search(r"(?m)^anon (\d+)", text_or_empty("/sys/fs/cgroup/memory.stat"))
    if anonymous:
        total, available = min(total, int(limit)), min(available, int(limit) - int(anonymous[1]))
    return {"total": total, "available": available}


def resources() -> readings.Resources:
    shm = os.statvfs("/dev/shm") if os.path.isdir("/dev/shm") else None
    return {
        "memory": memory(),
        "shm": {"total": shm.f_blocks * shm.f_frsize, "available": shm.f_bavail * shm.f_frsize} if shm else None,
        "login_limits": processes.limits_of(os.getpid()),
        "infiniband": any(INFINIBAND.glob("*")),
    }


def on_bus() -> dict[str, str]:
    """The class of each of NVIDIA's devices, by address, but for the ones that belong to virtual machines."""
    return {
        device.name: text_or_empty(device / "class")[:6]
        for device in sorted(PCI.glob("*"))
        if text_or_empty(device / "vendor").strip() == NVIDIA
        and (device / "driver").resolve().name not in ("vfio-pci", "pci-stub")
    }


def gpus_on(bus: dict[str, str]) -> list[str]:
    return [address for address, kind in bus.items() if kind in (VGA, HEADLESS)]


def device_id(gpu: str) -> int:
    return int(text_or_empty(PCI / gpu / "device") or "0", 16)


def _old_displays(bus: dict[str, str]) -> list[str]:
    """Display GPUs from before Turing, beside a newer GPU. The driver that this one needs may not run them."""
    old = [gpu for gpu in gpus_on(bus) if device_id(gpu) < TURING]
    return [gpu for gpu in old if bus[gpu] == VGA] if len(old) < len(gpus_on(bus)) else []


def manages_switches(adapter: Path) -> bool:
    """From HGX B200, NVSwitches are not on the bus, but behind an InfiniBand adapter. Only root may read its VPD."""
    try:
        with open(adapter / "device/vpd", "rb") as file:
            return b"SW_MNG" in file.read(VPD_BYTES)
    except OSError:
        return False


def may_manage_switches(bus: dict[str, str]) -> bool:
    """Reading a VPD is slow, and those switches come only with Blackwell and later."""
    return max(map(device_id, gpus_on(bus)), default=0) >= BLACKWELL


def _switches(bus: dict[str, str]) -> readings.Switches | None:
    nodes = [*Path("/dev").glob("nvidia-nvswitch[0-9]*"), *Path("/proc/driver/nvidia-nvswitch/devices").glob("*")]
    if nodes or BRIDGE in bus.values():
        return "pci"
    return "infiniband" if may_manage_switches(bus) and any(map(manages_switches, INFINIBAND.glob("*"))) else None


def _fabric_manager() -> readings.FabricManager:
    running = [pid for pid in processes.pids() if text_or_empty(f"/proc/{pid}/comm").startswith("nv-fabricmanage")]
    try:
        version = re.search(r"\d+\.\d+(\.\d+)?", run(["nv-fabricmanager", "--version"], SECONDS, found=True))
    except HostError:
        version = None
    starts = [ticks / os.sysconf("SC_CLK_TCK") for ticks in map(processes.start_of, running) if ticks]
    started = processes.time_at(min(starts)) if starts else None
    return {"running": bool(running), "version": version[0] if version else None, "started": started}


def in_container() -> bool:
    """One that boots systemd counts as a machine of its own."""
    marks = ("/.dockerenv", "/run/.containerenv", "/var/run/secrets/kubernetes.io", "/.singularity.d")
    if systemd.booted():
        return False
    # Every runtime for GPUs mounts the driver's libraries from outside.
    return any(map(os.path.exists, marks)) or "/libnvidia-ml.so" in text_or_empty("/proc/self/mountinfo")


def nvidia() -> readings.Nvidia:
    """Containers may lack any of this."""
    module = re.search(r"Kernel Module(?: for \S+)? +([\d.]+)", text_or_empty("/proc/driver/nvidia/version"))
    bus = on_bus()
    switches = _switches(bus)
    return {
        "module_version": module[1] if module else None,
        "nouveau": os.path.isdir("/sys/module/nouveau"),
        "persistence_daemon": os.path.exists("/run/nvidia-persistenced/socket"),
        "gpus_on_bus": gpus_on(bus),
        "old_displays": _old_displays(bus),
        "switches": switches,
        "fabric_manager": _fabric_manager() if switches else None,
        "in_container": in_container(),
    }
