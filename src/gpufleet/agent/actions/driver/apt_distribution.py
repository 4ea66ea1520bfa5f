"""Debian's packages, which DKMS builds, and Ubuntu's, whose modules come built and signed."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

from ...core.common import HostError, say
from .apt import PARTS, Apt

if TYPE_CHECKING:
    from ...protocol.driver import DriverInstall

LEAN = "--no-install-recommends"  # they would bring an X server
# NVIDIA's repository has packages of the same names.
WITHOUT_NVIDIAS = f"{PARTS}\nPin: release l=NVIDIA CUDA\nPin-Priority: -1\n"


def _branch_of(version: str) -> int:
    return int(version.rpartition(":")[2].partition(".")[0])


class Distribution(Apt):
    nvlsm_fix = 'Add NVIDIA\'s repository, which alone has nvlsm, or set "driver_source": "nvidia".'

    def __init__(self, wanted: DriverInstall, scratch: Path) -> None:
        super().__init__(wanted, scratch)
        self.names: list[str] = []
        self.prefer(WITHOUT_NVIDIAS)

    def install_driver(self) -> None:
        self.install(LEAN, *self.names)


class Debian(Distribution):
    """It has one branch, and no Fabric Manager."""

    origin = "Debian"

    def check_driver(self) -> None:
        self.update()
        module = "nvidia-open-kernel-dkms" if self.wanted["modules"] == "open" else "nvidia-kernel-dkms"
        driver = [module, "libcuda1", "nvidia-smi", "nvidia-persistenced"]
        if absent := [name for name in ("nvidia-kernel-dkms", "nvidia-support") if not self.candidate(name)]:
            fix = "Add contrib, non-free and non-free-firmware to the components of Debian's sources in /etc/apt."
            raise HostError(f"no apt source of Debian's has {' or '.join(absent)}", fix)
        self.choose_branch([_branch_of(self.candidate("nvidia-kernel-dkms"))])
        self.names = [*self.headers(), *driver]
        fix = "It needs contrib, non-free and non-free-firmware. Purge any other driver's packages."
        self.rehearse(LEAN, *self.names, fix=fix)


class Ubuntu(Distribution):
    """Its -server branches, for which it has Fabric Manager too."""

    origin = "Ubuntu's restricted component"

    def _branches(self) -> list[int]:
        """The packages of a branch that has ended only bring those of another."""
        listing = self.apt("apt-cache", "search", "--names-only", "^nvidia-utils-[0-9]+-server$")
        found = re.findall(r"(?mi)^nvidia-utils-(\d+)-server - (?!.*transitional)", listing)
        return [int(branch) for branch in found]

    def _kernels(self, packages: list[str]) -> list[str]:
        """Those of the running one's flavour, the newest last."""
        flavour = re.escape(self.wanted["kernel"].split("-", 2)[-1])
        found = re.findall(rf"(?m)^linux-image-(\d[\d.]+-\d+-{flavour})$", "\n".join(packages))
        return sorted({self.wanted["kernel"], *found}, key=lambda one: list(map(int, re.findall(r"\d+", one))))

    def _kernel_followers(self) -> list[str]:
        """The metapackages that move to each new kernel."""
        images, installed = self.kernel_metapackages(), self.installed()
        names = [image.replace("-image-", part) for image in images for part in ("-", "-image-", "-headers-")]
        return [name for name in names if name in installed]

    def _for_fabric(self, version: str | None) -> list[str]:
        names = [f"{name}-{_branch_of(version or '0')}" for name in ("nvidia-fabricmanager", "libnvidia-nscq")]
        return [*(self.at_version(names, version) if version else []), *self.subnet_manager()]

    def check_driver(self) -> None:
        self.update()
        self.choose_branch(self._branches())
        utilities = f"nvidia-utils-{self.branch}-server"
        kind = f"{self.branch}-server{'-open' if self.wanted['modules'] == 'open' else ''}"
        driver = [f"nvidia-headless-no-dkms-{kind}", utilities]
        fabric = self._for_fabric(self.candidate(utilities).partition("-")[0]) if self.wanted["switches"] else []
        installed = list(self.installed())
        self.kernel = self._kernels(installed)[-1]  # it is the one that boots next
        modules = [f"linux-modules-nvidia-{kind}-{one}" for one in sorted({self.wanted["kernel"], self.kernel})]
        try:
            self.names = [*modules, *driver]
            self.rehearse(LEAN, *self.names, *fabric)
        except HostError:
            # Ubuntu builds a driver's current version only for its current kernels.
            flavours = [
                name[len("linux-image-") :].replace("virtual", "generic") for name in self.kernel_metapackages()
            ]
            if not flavours:
                raise
            modules = [f"linux-modules-nvidia-{kind}-{flavour}" for flavour in dict.fromkeys(flavours)]
            self.names = [*self._kernel_followers(), *modules, *driver]
            self.kernel = self._kernels([*installed, *self.rehearse(LEAN, *self.names, *fabric)])[-1]
            say(f"Ubuntu's modules of branch {self.branch} need kernel {self.kernel}, which is installed with them")

    def build_module(self, fix: str) -> None:
        """There is nothing to build."""

    def check_fabric_manager(self, version: str | None) -> None:
        self.update()
        self.rehearse(LEAN, *self._for_fabric(version))

    def install_fabric_manager(self, version: str | None) -> None:
        self.install(LEAN, *self._for_fabric(version))

    def hold(self, version: str) -> list[str]:
        """A later kernel's modules need a later driver, so beside a held driver it would boot without any."""
        super().hold(version)
        held, prebuilt = self.held(), any(name.startswith("linux-modules-nvidia-") for name in self.installed())
        names = [name for name in self._kernel_followers() if prebuilt and name not in held]
        if names:
            self.run(["apt-mark", "hold", *names], f"holding the kernel with its modules: {', '.join(names)}")
        return names
