"""What the package managers have in common."""

from __future__ import annotations

import http.client
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Collection, Sequence

from ...core.common import HostError, mask_credentials, run
from ..sources import Sources

if TYPE_CHECKING:
    from ...protocol.driver import DriverInstall

INSTALL_SECONDS = 3600
# Fabric Manager starts these where the NVSwitches are managed over InfiniBand. Their versions are their own.
SUBNET_MANAGER = ("nvlsm", "infiniband-diags")
NO_HEADERS = "If the repositories no longer have this kernel's headers, upgrade the kernel and reboot."


def is_part(name: str, version: str) -> bool:
    """Whether a package is the driver's. TensorRT, the toolkit and DCGM have such names, but no such version."""
    if re.match(r"nvidia-driver-pinning-|linux-(modules|objects)-nvidia-\d{3}|linux-signatures-nvidia-", name):
        return True
    return bool(re.search(r"(?i)nvidia|cuda|^libnv|libxnvctrl", name) and re.match(r"(\d+:)?[3-9]\d\d\.\d", version))


def suitable(offered: Collection[int], wanted: DriverInstall) -> list[int]:
    """The best first: the usual branch, else the next after it, else the last before it."""
    usual = wanted["branch"]
    allowed = [branch for branch in offered if wanted["least"] <= branch <= wanted["most"]]
    return sorted(allowed, key=lambda branch: (branch < usual, abs(branch - usual)))


class Packages:
    """The `check_` methods change nothing but the package lists, and keep their drafts in `scratch`."""

    initramfs: Sequence[str]
    origin: str
    """Where the packages come from, as messages name it."""
    no_branch_fix = "Set another driver_branch, or another driver_source."

    def __init__(self, wanted: DriverInstall, scratch: Path) -> None:
        self.wanted, self.scratch = wanted, scratch
        self.branch = wanted["branch"]
        self.kernel = wanted["kernel"]
        """The one that must have the module."""
        self.sources = Sources("", "", wanted["env"])
        self.env = {**os.environ, "LC_ALL": "C"}

    def run(self, command: Sequence[str], doing: str = "", fix: str = "") -> str:
        return run(command, INSTALL_SECONDS, doing=doing, fix=fix, env=self.env)

    def download(self, url: str) -> bytes:
        try:
            with self.sources.open(url) as response:
                return bytes(response.read())
        except (OSError, http.client.HTTPException) as error:
            fix = "Check the proxy in `download_env`, or name a mirror in `driver_repository`."
            raise HostError(mask_credentials(f"cannot download {url}: {error}"), fix) from None

    def choose_branch(self, offered: Collection[int]) -> None:
        choices, least, most = suitable(offered, self.wanted), self.wanted["least"], self.wanted["most"]
        if not choices:
            needed = f"branch {least}" if least == most else f"branch from {least} to {most}"
            others = f", only {', '.join(map(str, sorted(set(offered))))}" if offered else ""
            raise HostError(f"{self.origin} has no driver of {needed}{others}", self.no_branch_fix)
        self.branch = choices[0]

    def check_driver(self) -> None:
        """Settle the branch, and see that all its packages are to be had."""
        raise NotImplementedError

    def check_fabric_manager(self, version: str | None) -> None:
        """See that Fabric Manager is to be had or, without a version, only what it needs beside itself."""
        raise NotImplementedError

    def add_repository(self) -> None:
        """The one that a check has tried, if any."""

    def release(self, held: Sequence[str]) -> list[str]:
        """Lift the holds on the driver and on `held`, which are gpufleet's, and no others. Return them."""
        raise NotImplementedError

    def restore(self, released: Sequence[str]) -> None:
        raise NotImplementedError

    def install_driver(self) -> None:
        raise NotImplementedError

    def build_module(self, fix: str) -> None:
        self.run(["dkms", "autoinstall", "-k", self.kernel], "building the kernel module", fix)

    def install_fabric_manager(self, version: str | None) -> None:
        raise NotImplementedError

    def hold(self, version: str) -> list[str]:
        """Hold the driver. Return what else had to be held with it."""
        raise NotImplementedError
