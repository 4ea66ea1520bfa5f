"""What decides how a driver is installed, and whether it may be."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ...core import processes
from ...core.common import Exited, HostError, run
from ...core.disk import read_record, read_text
from ...probe import kernel, kernel_module
from . import apt_sources

if TYPE_CHECKING:
    from ...protocol.driver import DriverRecord, System
    from ...protocol.readings import Program

# Outside the prefix, since the driver outlives deploys/remove.py.
RECORD = Path("/var/lib/gpufleet/driver.json")
# They keep the devices open, and do no work on them.
DAEMONS = ("nvidia-persiste", "nv-fabricmanage", "nv-hostengine", "dcgm-exporter", "nvidia-smi", "nvidia-powerd")


def _signing_key(ubuntu: bool) -> Path:
    """The certificate that DKMS signs modules with."""
    files = [Path("/etc/dkms/framework.conf"), *sorted(Path("/etc/dkms/framework.conf.d").glob("*.conf"))]
    named = [
        key for file in files for key in re.findall(r"""(?m)^mok_certificate=["']?([^"'\s]+)""", read_text(file) or "")
    ]
    return Path(named[-1] if named else "/var/lib/shim-signed/mok/MOK.der" if ubuntu else "/var/lib/dkms/mok.pub")


def _unenrolled_key(ubuntu: bool) -> str | None:
    """None without Secure Boot, or where the firmware trusts the key."""
    if not kernel_module.secure_boot():
        return None
    key = _signing_key(ubuntu)
    try:
        answer = run(["mokutil", "--test-key", key], 30)
    except Exited as error:  # its versions disagree on the exit status
        answer = error.output
    except HostError:
        answer = ""
    return None if re.search(r"is already (enrolled|in db|in the built-in)", answer) else str(key)


def _users() -> list[Program]:
    """List who has a GPU open. It reads /proc, since NVML does not start beside a module of another version."""
    holders = [
        processes.identify(pid)
        for pid in processes.pids()
        if any(re.fullmatch(r"/dev/nvidia(\d+|-uvm)", link) for link in processes.open_files(pid))
    ]
    return [holder for holder in holders if holder.get("name") not in DAEMONS]


def last_install() -> DriverRecord | None:
    return cast("DriverRecord | None", read_record(RECORD))


def examine() -> System:
    release = kernel.os_release()
    names = [release.get("ID", "linux"), *release.get("ID_LIKE", "").split()]
    bus = kernel.on_bus()
    gpus = {gpu: kernel.device_id(gpu) for gpu in kernel.gpus_on(bus)}
    return {
        "names": names,
        "version": release.get("VERSION_ID", ""),
        "kernel": os.uname().release,
        "devices": list(gpus.values()),
        "displays": [device for gpu, device in gpus.items() if bus[gpu] == kernel.VGA],
        "unenrolled_key": _unenrolled_key("ubuntu" in names),
        "users": _users(),
        "runfile": shutil.which("nvidia-uninstall") is not None,
        "stale_source": apt_sources.is_stale(),
        "record": last_install(),
    }
