"""What every install with apt needs: trying it first, leaving dpkg whole, and holds."""

from __future__ import annotations

import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Sequence

from ...core.common import HostError, say
from ...core.disk import text_or_empty
from . import apt_sources
from .packages import NO_HEADERS, SUBNET_MANAGER, Packages, is_part

if TYPE_CHECKING:
    from ...protocol.driver import DriverInstall

OPTIONS = ("-y", "-o", "DPkg::Lock::Timeout=600", "-o", "Dpkg::Options::=--force-confold")
DKMS = Path("/var/lib/dkms")
BUILD_LOG = Path("/var/log/gpufleet-dkms.log")
PARTS = "Package: /nvidia|cuda|^libnv|^libxnvctrl/"
CONFLICT = "Purge the driver packages that conflict, or lift the hold that is in the way (`apt-mark showhold`)."


class Apt(Packages):
    initramfs = ("update-initramfs", "-u")
    nvlsm_fix = "Check `driver_repository`, and that the distribution's own sources are there."

    def __init__(self, wanted: DriverInstall, scratch: Path) -> None:
        super().__init__(wanted, scratch)
        self.env.update(DEBIAN_FRONTEND="noninteractive", NEEDRESTART_SUSPEND="1")
        self.view: list[str] = []
        """Options that show apt other sources or preferences than the host's."""

    def apt(self, program: str, *arguments: str, doing: str = "", fix: str = "") -> str:
        return self.run([program, *arguments, *self.view], doing, fix)

    def prefer(self, records: str) -> None:
        """Override the host's preferences, for as long as `view` lasts."""
        preferences = self.scratch / "preferences"
        preferences.write_bytes(f"{records}\n{text_or_empty(apt_sources.APT / 'preferences')}".encode())
        self.view += ["-o", f"Dir::Etc::Preferences={preferences}"]

    def update(self, fix: str = "Check the host's apt sources and proxy.") -> None:
        options = ("-o", "APT::Update::Error-Mode=any", "--no-list-cleanup")
        self.apt("apt-get", "update", *options, doing="updating the package lists", fix=fix)

    def versions(self, name: str) -> list[str]:
        rows = [line.split("|") for line in self.apt("apt-cache", "madison", name).splitlines()]
        return [row[1].strip() for row in rows if row[0].strip() == name and row[-1].endswith("Packages")]

    def candidate(self, name: str) -> str:
        found = re.search(rf"(?m)^{re.escape(name)}:\n.*\n +Candidate: (\d\S*)", self.apt("apt-cache", "policy", name))
        return found[1] if found else ""

    def _listed(self, states: str) -> dict[str, str]:
        listing = self.run(["dpkg-query", "--show", "--showformat=${db:Status-Status} ${binary:Package} ${Version}\\n"])
        return dict(re.findall(rf"(?m)^(?:{states}) (\S+) (\S+)$", listing))

    def installed(self) -> dict[str, str]:
        return self._listed("installed")

    def _unfinished(self) -> dict[str, str]:
        return self._listed("half-installed|unpacked|half-configured")

    def held(self) -> list[str]:
        return self.run(["apt-mark", "showhold"]).split()

    def kernel_metapackages(self) -> list[str]:
        """Such as linux-image-generic, which bring the next kernel."""
        return [name for name in self.installed() if re.match(r"linux-image-(?!unsigned|extra)[a-z]", name)]

    def headers(self) -> list[str]:
        """The missing ones. With their metapackage, DKMS can build for the next kernel too."""
        installed, held, own = self.installed(), self.held(), f"linux-headers-{self.kernel}"
        if own not in installed and not self.candidate(own):
            raise HostError(f"no apt source has {own}", NO_HEADERS)
        following = [name.replace("-image-", "-headers-") for name in self.kernel_metapackages() if name not in held]
        return [name for name in (own, *filter(self.candidate, following)) if name not in installed]

    def subnet_manager(self) -> list[str]:
        """The missing parts, on a host that needs one."""
        installed = self.installed()
        missing = [name for name in SUBNET_MANAGER if self.wanted["switches"] == "infiniband" and name not in installed]
        if absent := [name for name in missing if not self.candidate(name)]:
            message = f"its NVSwitches are managed over InfiniBand, and no apt source has {' or '.join(absent)}"
            raise HostError(message, self.nvlsm_fix)
        return missing

    def at_version(self, names: Sequence[str], version: str) -> list[str]:
        """Name the packages as apt takes them. `version` is a whole one, or a branch."""
        found = []
        for name in names:
            matching = [one for one in self.versions(name) if re.match(rf"{re.escape(version)}[.-]", one)]
            if not matching:
                fix = "Set driver_branch to a later one, or install the driver and Fabric Manager by hand."
                raise HostError(f"{self.origin} has no {name} {version}, which its NVSwitches need", fix)
            found.append(f"{name}={matching[0]}")
        return found

    def rehearse(self, *arguments: str, fix: str = CONFLICT) -> list[str]:
        """Return what the install would bring. It may replace a held driver, and no other held package."""
        self._finish_interrupted()
        own, status = self._own_holds(self.wanted["held"]), self.scratch / "status"
        records = self.run(["dpkg-query", "--status"]).split("\n\n")
        is_own = tuple(f"Package: {name.partition(':')[0]}\n" for name in own)
        released = (
            one.replace("Status: hold", "Status: install") if one.startswith(is_own) else one for one in records
        )
        status.write_bytes("\n\n".join(released).encode())
        options = [
            "--simulate",
            "--allow-change-held-packages",
            "--allow-downgrades",
            "-o",
            f"Dir::State::status={status}",
        ]
        try:
            output = self.apt("apt-get", "install", *options, *arguments)
        except HostError as failure:
            raise HostError(f"apt cannot install the driver: {failure.message}", fix) from None
        changed = re.findall(r"(?m)^(?:Inst|Remv) (\S+)", output)
        if kept := sorted(set(changed) & set(self.held()) - set(own)):
            raise HostError(f"the install would change {', '.join(kept)}, which someone holds", CONFLICT)
        return re.findall(r"(?m)^Inst (\S+)", output)

    def _finish_interrupted(self) -> None:
        if self.run(["dpkg", "--audit"]).strip():
            try:
                self.run(["dpkg", "--configure", "-a"], "finishing an interrupted install")
            except HostError as failure:
                self._back_out([name for name, version in self._unfinished().items() if is_part(name, version)])
                if self._unfinished():
                    raise HostError(failure.message, "Fix that first: `apt-get --fix-broken install`.") from None

    def _back_out(self, names: Sequence[str]) -> None:
        """A package that cannot be configured, as when DKMS cannot build, would fail every later use of apt."""
        if names:
            with suppress(HostError):
                self.apt("apt-get", "remove", *OPTIONS, *names, doing=f"removing the unfinished {', '.join(names)}")

    def install(self, *arguments: str, fix: str = CONFLICT) -> None:
        names = [argument for argument in arguments if argument[0] != "-"]
        if not names:
            return
        before = self.installed()
        try:
            doing = f"installing {', '.join(names)}"
            self.apt("apt-get", "install", *OPTIONS, "--allow-downgrades", *arguments, doing=doing, fix=fix)
        except HostError as failure:
            unfinished = self._unfinished()
            logs = sorted(DKMS.glob("nvidia*/*/build/make.log"), key=lambda log: log.stat().st_mtime)
            if unfinished and logs:  # it goes with its package
                shutil.copyfile(logs[-1], BUILD_LOG)
                fix = f"Read {BUILD_LOG}. A new kernel may need a newer driver_branch."
            self._back_out([name for name in unfinished if name not in before or is_part(name, unfinished[name])])
            raise HostError(failure.message, fix) from None

    def _own_holds(self, held: Sequence[str]) -> list[str]:
        versions = {name.replace(":amd64", ""): version for name, version in self._listed(r"\S+").items()}
        return [name for name in self.held() if name in held or is_part(name, versions.get(name, ""))]

    def release(self, held: Sequence[str]) -> list[str]:
        names = self._own_holds(held)
        if names:
            self.run(["apt-mark", "unhold", *names])
        return names

    def restore(self, released: Sequence[str]) -> None:
        installed = {name.replace(":amd64", "") for name in self.installed()}
        if names := [name for name in released if name in installed]:
            self.run(["apt-mark", "hold", *names])

    def hold(self, version: str) -> list[str]:
        """Holding the metapackage alone would leave its parts free."""
        parts = [name for name, own in self.installed().items() if is_part(name, own)]
        if parts:
            self.run(["apt-mark", "hold", *parts], f"holding {len(parts)} packages of driver {version}")
        else:
            say(f"driver {version} is from no package, so nothing is held")
        return []
