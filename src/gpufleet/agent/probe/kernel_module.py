"""Whether NVIDIA's kernel module is installed, and what the kernel says of it. Read only where NVML shows no GPU."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Callable

from ..core.common import at_once, run
from ..core.disk import text_or_empty
from . import kernel_log

if TYPE_CHECKING:
    from ..protocol import readings

MODULES = Path("/lib/modules")
SECURE_BOOT = Path("/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c")
# Debian renames the module after its package.
_FILE = r"(?m)^(\S*/nvidia(?:-current|-current-open|-tesla[\w-]*?(?<=\d)|-tesla)?\.ko(?:\.\w+)?):"
# The module prints this before it looks for GPUs.
_ATTEMPT = "nvidia-nvlink: Nvlink Core is being initialized"
_COMPLAINT = (
    r"NVRM: +(?!loading NVIDIA|Persistence mode is dep|GPU at PCI|GPU Board Serial)(.+)"
    r"|(nvidia: (?:disagrees about version|version magic|Unknown symbol).*)"
    r"|(Lockdown: \S+ unsigned module loading is restricted|Loading of .*module.* is rejected)"
)
LINES = 8


def secure_boot() -> bool:
    return text_or_empty(SECURE_BOOT).endswith("\1")


def _file(release: str) -> Path | None:
    """Find a kernel's NVIDIA module in depmod's index, which is what modprobe reads."""
    index = text_or_empty(MODULES / release / "modules.dep")
    found = re.search(_FILE, "\n".join(line for line in index.splitlines() if "/nvidia" in line))
    return MODULES / release / found[1] if found else None


def complaint_in(log: str) -> str:
    """About the last attempt to load the module. Each call of NVML can make one, so they repeat."""
    found = re.findall(_COMPLAINT, log.rpartition(_ATTEMPT)[2])
    lines = list(dict.fromkeys("".join(groups).strip()[:200] for groups in found))
    return " ".join(lines[:LINES])


def examine(timeout: float) -> readings.KernelModule:
    """A slow log costs only the complaint."""
    release = os.uname().release
    file = _file(release)
    jobs: dict[str, Callable[[], str]] = {}
    if file:
        jobs["modinfo"] = lambda: run(["modinfo", "--field=version", str(file)], timeout).strip()
    if file or os.path.isdir("/proc/driver/nvidia"):
        jobs["log"] = lambda: complaint_in(kernel_log.read())
    said = at_once(jobs, 0.8 * timeout)[0]
    return {
        "kernel": release,
        "installed": file is not None,
        "version": said.get("modinfo", ""),
        "other_kernels": [] if file else sorted(folder.name for folder in MODULES.glob("*") if _file(folder.name)),
        "secure_boot": secure_boot(),
        "complaint": said.get("log"),
    }
