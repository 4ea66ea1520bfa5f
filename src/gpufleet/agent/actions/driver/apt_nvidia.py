"""NVIDIA's packages for Ubuntu and Debian, by its Driver Installation Guide."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Callable

from ...core.disk import write_text
from . import apt_sources
from .apt import CONFLICT, PARTS, Apt
from .packages import suitable

if TYPE_CHECKING:
    from ...protocol.driver import DriverInstall


def _fabric_manager(branch: int) -> list[str]:
    return [f"{name}{f'-{branch}' if branch < 580 else ''}" for name in ("nvidia-fabricmanager", "libnvidia-nscq")]


class NvidiaApt(Apt):
    def __init__(self, wanted: DriverInstall, scratch: Path) -> None:
        super().__init__(wanted, scratch)
        self.origin = f"NVIDIA's repository for {wanted['distribution']}"
        self.driver = "nvidia-open" if wanted["modules"] == "open" else "cuda-drivers"
        self.key: bytes | None = None
        """The repository's, if the host needs an entry for it."""

    def _try_repository(self, host_has_it: Callable[[], bool]) -> None:
        """Unless the host's own sources do, as a local repository or another mirror may."""
        url, parts = self.wanted["repository"], self.scratch / "sources"
        parts.mkdir()
        for path in apt_sources.others():
            (parts / path.name).symlink_to(path)
        self.view = ["-o", f"Dir::Etc::SourceParts={parts}"]
        self.update()
        if apt_sources.is_named(url) or host_has_it():
            return
        self.key, keyring = self.download(f"{url}/cuda-archive-keyring.gpg"), self.scratch / "nvidia.gpg"
        keyring.write_bytes(self.key)
        keyring.chmod(0o644)
        (parts / apt_sources.SOURCE.name).write_text(apt_sources.entry(url, keyring))
        self.update("Check the host's proxy, and `driver_repository`.")

    def _branches(self) -> list[int]:
        names = self.apt("apt-cache", "pkgnames", "nvidia-driver-pinning-")
        return [int(branch) for branch in re.findall(r"(?m)^nvidia-driver-pinning-(\d+)$", names)]

    def check_driver(self) -> None:
        self._try_repository(lambda: self.branch in suitable(self._branches(), self.wanted))
        self.choose_branch(self._branches())
        if self.wanted["switches"]:
            self.at_version(_fabric_manager(self.branch), str(self.branch))
        # What the pinning package will say.
        self.prefer(f"{PARTS}\nPin: version {self.branch}*\nPin-Priority: 1001\n\n{apt_sources.PREFERRED}")
        names = [*self.headers(), *self.subnet_manager(), f"nvidia-driver-pinning-{self.branch}", self.driver]
        self.rehearse(*names, fix=f"Debian needs its contrib component. {CONFLICT}")

    def _for_fabric(self, version: str | None) -> list[str]:
        own = self.at_version(_fabric_manager(int(version.partition(".")[0])), version) if version else []
        return [*own, *self.subnet_manager()]

    def check_fabric_manager(self, version: str | None) -> None:
        def host_has_it() -> bool:
            manager = _fabric_manager(int(version.partition(".")[0]))[0] if version else ""
            has_manager = not version or any(one.startswith(f"{version}-") for one in self.versions(manager))
            return has_manager and (self.wanted["switches"] != "infiniband" or bool(self.candidate("nvlsm")))

        self._try_repository(host_has_it)
        self.rehearse(*self._for_fabric(version))

    def add_repository(self) -> None:
        if self.key is None:
            apt_sources.remove()
        else:
            apt_sources.add(self.wanted["repository"], self.key)
        self.view = []

    def install_driver(self) -> None:
        write_text(apt_sources.PREFERENCE, apt_sources.PREFERRED)
        self.install(*self.headers())
        self.install(f"nvidia-driver-pinning-{self.branch}")  # apt reads its preferences only when it starts
        self.install(self.driver)

    def install_fabric_manager(self, version: str | None) -> None:
        self.install(*self._for_fabric(version))
