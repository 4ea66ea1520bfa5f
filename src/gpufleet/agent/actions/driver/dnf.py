"""NVIDIA's packages for RHEL and its rebuilds, by its Driver Installation Guide."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Sequence

from ...core.common import HostError
from ...core.disk import text_or_empty, write_text
from .packages import NO_HEADERS, SUBNET_MANAGER, Packages, is_part, suitable

if TYPE_CHECKING:
    from ...protocol.driver import DriverInstall

SOURCE = Path("/etc/yum.repos.d/gpufleet-nvidia.repo")
# The other folders in which dnf looks by default.
FOLDERS = ("/etc/yum/repos.d", "/etc/distro.repos.d")
# What dnf protects by default.
PROTECTED = ("dnf", "glob:/etc/yum/protected.d/*.conf", "glob:/etc/dnf/protected.d/*.conf")


def _fabric_manager(branch: int) -> list[str]:
    if branch < 580:
        return ["nvidia-fabric-manager", f"libnvidia-nscq-{branch}"]
    return ["nvidia-fabricmanager", "libnvidia-nscq"]


class Dnf(Packages):
    initramfs = ("dracut", "--force")

    def __init__(self, wanted: DriverInstall, scratch: Path) -> None:
        super().__init__(wanted, scratch)
        self.origin = f"NVIDIA's repository for {wanted['distribution']}"
        self.has_streams = wanted["distribution"] in ("rhel8", "rhel9")
        self.driver = "nvidia-open" if wanted["modules"] == "open" else "cuda-drivers"
        self.headers = f"kernel{'-uek' if 'uek' in self.kernel else ''}-devel-{self.kernel}"
        self.entry: str | None = None
        """The repository's, if the host needs one."""
        self.view: list[str] = []
        self.kept: list[str] = []
        """The packages that others have locked."""

    def _install(self, *names: str, fix: str = "") -> None:
        # A lock does not keep --allowerasing from a package.
        kept = [f"--setopt=protected_packages={','.join([*PROTECTED, *self.kept])}"] if self.kept else []
        self.run(["dnf", "-y", "install", "--allowerasing", *names, *kept], f"installing {', '.join(names)}", fix)

    def _versions(self, name: str, *options: str) -> list[str]:
        """Whatever stream is enabled and whatever is locked."""
        query = ["repoquery", "--disable-modular-filtering", "--queryformat", "version %{version}", *options, name]
        return re.findall(r"(?m)^version (\S+)$", self.run(["dnf", "-q", "-y", *self.view, *query]))

    def _require(self, name: str, version: str, why: str, fix: str) -> None:
        offered = self._versions(name) or self._versions(name, "--installed")
        if not any(not version or f"{one}.".startswith(f"{version}.") for one in offered):
            raise HostError(f"no repository has {' '.join(filter(None, [name, version]))}, which {why}", fix)

    def _branches(self) -> list[int]:
        return [int(version.partition(".")[0]) for version in self._versions(self.driver)]

    def _try_repository(self, host_has_it: Callable[[], bool]) -> None:
        """Unless the host's own repositories do. Two with one id would be reported at every use of dnf."""
        url, name, folder = self.wanted["repository"], f"cuda-{self.wanted['distribution']}", self.scratch / "repos"
        folder.mkdir()
        for path in SOURCE.parent.glob("*.repo"):
            if path != SOURCE:
                (folder / path.name).symlink_to(path)
        self.view = [f"--setopt=reposdir={','.join([str(folder), *FOLDERS])}"]
        self.run(["dnf", "clean", "expire-cache"])
        if (
            any(re.search(rf"(?m)^\[{name}-x86_64\]", text_or_empty(path)) for path in folder.iterdir())
            or host_has_it()
        ):
            return
        # NVIDIA's own file names the signing key, which differs between releases.
        text = self.download(f"{url}/{name}.repo").decode()
        self.entry = re.sub(r"(?m)^(baseurl|gpgkey)=\S*/x86_64", lambda line: f"{line[1]}={url}", text)
        (folder / SOURCE.name).write_text(self.entry)

    def _check_fabric(self, version: str | None) -> None:
        fix = "Check `driver_repository`, or set another driver_branch."
        for name in _fabric_manager(int(version.partition(".")[0])) if version else ():
            self._require(name, version or "", "its NVSwitches need", fix)
        for name in SUBNET_MANAGER if self.wanted["switches"] == "infiniband" else ():
            self._require(name, "", "NVSwitches that are managed over InfiniBand need", fix)

    def check_driver(self) -> None:
        self._try_repository(lambda: self.branch in suitable(self._branches(), self.wanted))
        self.choose_branch(self._branches())
        self._require(self.headers, "", "DKMS needs", NO_HEADERS)
        if self.wanted["switches"]:
            self._check_fabric(str(self.branch))

    def check_fabric_manager(self, version: str | None) -> None:
        def host_has_it() -> bool:
            has_manager = not version or version in self._versions(_fabric_manager(int(version.partition(".")[0]))[0])
            return has_manager and (self.wanted["switches"] != "infiniband" or bool(self._versions("nvlsm")))

        self._try_repository(host_has_it)
        self._check_fabric(version)

    def add_repository(self) -> None:
        if self.entry is None:
            SOURCE.unlink(missing_ok=True)
        else:
            write_text(SOURCE, self.entry)
        self.view = []
        self._install("python3-dnf-plugin-versionlock")

    def release(self, held: Sequence[str]) -> list[str]:
        listing = re.findall(r"(?m)^(([\w.+-]+?)-(\d+:\S+))$", self.run(["dnf", "-q", "versionlock", "list"]))
        locks = [lock for lock, name, version in listing if is_part(name, version)]
        self.kept = [name for lock, name, _ in listing if lock not in locks]
        if locks:
            self.run(["dnf", "versionlock", "delete", *locks])
        return locks

    def restore(self, released: Sequence[str]) -> None:
        self.release([])
        if released:
            self.run(["dnf", "versionlock", "add", "--raw", *released])

    def install_driver(self) -> None:
        self._install(self.headers, "kernel-headers", fix=NO_HEADERS)
        if not self._versions("dkms"):
            self._install("epel-release", fix="DKMS comes from EPEL. On RHEL, enable that and CodeReady Builder first.")
        if self.has_streams:
            self.run(["dnf", "-y", "module", "reset", "nvidia-driver"])
            stream = f"nvidia-driver:{self.branch}-{'open' if self.wanted['modules'] == 'open' else 'dkms'}"
            self.run(["dnf", "-y", "module", "enable", stream], fix="Set another driver_branch.")
        else:
            self.run(["dnf", "-y", "versionlock", "add", f"*nvidia*{self.branch}*"], fix="Set another driver_branch.")
        # With the branch in its name, one of another branch that is installed does not count.
        self._install(f"{self.driver}-{self.branch}.*")

    def install_fabric_manager(self, version: str | None) -> None:
        names = [f"{name}-{version}" for name in _fabric_manager(int(version.partition(".")[0]))] if version else []
        self._install(*names, *(SUBNET_MANAGER if self.wanted["switches"] == "infiniband" else ()))

    def hold(self, version: str) -> list[str]:
        listing = self.run(["rpm", "--query", "--all", "--queryformat", "%{NAME} %{VERSION}\\n"])
        names = re.findall(rf"(?m)^(\S+) {re.escape(version)}$", listing)
        parts = sorted({name for name in names if is_part(name, version)})
        self.release([])  # a lock on the branch would allow its later versions
        if parts:
            self.run(["dnf", "versionlock", "add", *parts], f"holding {len(parts)} packages of driver {version}")
        return []
