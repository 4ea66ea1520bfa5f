"""The steps of an install. Each can be run again."""

from __future__ import annotations

import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Iterator, Literal

from ...core import audit, processes, systemd
from ...core.common import HostError, run, run_to_the_end, say
from ...core.disk import write_record, write_text
from ...core.layout import UNITS, Layout
from ...core.lease import flocked
from . import apt_sources
from .apt_distribution import Debian, Ubuntu
from .apt_nvidia import NvidiaApt
from .dnf import Dnf
from .packages import Packages
from .system import RECORD, last_install

if TYPE_CHECKING:
    from ...protocol.driver import DriverRecord, DriverRequest

NOUVEAU = Path("/etc/modprobe.d/gpufleet-nouveau.conf")
NVLSM = Path("/opt/nvidia/nvlsm/sbin/nvlsm")
IB_UMAD = Path("/etc/modules-load.d/gpufleet-ib-umad.conf")
PERSISTENCE = "nvidia-persistence-mode.service"
PERSISTENCE_UNIT = """\
# Written by gpufleet. Ubuntu starts nvidia-persistenced with the mode off.
[Unit]
Description=Persistence mode for all NVIDIA GPUs
Wants=nvidia-persistenced.service
After=nvidia-persistenced.service

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/usr/bin/nvidia-smi --persistence-mode=1

[Install]
WantedBy=multi-user.target
"""
FABRIC_MANAGER = "nvidia-fabricmanager.service"


@contextmanager
def _packages(layout: Layout, wanted: DriverRequest) -> Iterator[Packages]:
    kind: type[Packages] = Dnf if wanted["distribution"].startswith("rhel") else NvidiaApt
    if wanted["source"] == "distribution":
        kind = Ubuntu if wanted["distribution"].startswith("ubuntu") else Debian
    with flocked(layout), tempfile.TemporaryDirectory(prefix="gpufleet-driver-") as scratch:
        run_to_the_end()  # a package manager must not be stopped half way
        Path(scratch).chmod(0o755)  # apt reads keys as a user of its own
        apt_sources.fix()
        last = last_install()
        yield kind({**wanted, "held": last.get("held", []) if last else []}, Path(scratch))


@contextmanager
def _released(packages: Packages) -> Iterator[list[str]]:
    released = packages.release(packages.wanted["held"])
    try:
        yield released
    except HostError:
        with suppress(HostError):
            packages.restore(released)
        raise


def _record(state: Literal["installing", "installed"], packages: Packages, held: list[str]) -> None:
    record: DriverRecord = {"state": state, "boot": processes.boot_id(), "branch": packages.branch, "held": held}
    write_record(RECORD, dict(record))


def _built_version(packages: Packages) -> str:
    """The package managers succeed even where DKMS has built nothing for this kernel."""

    def built() -> str | None:
        # Debian's packages rename the module.
        for name in ("nvidia", "nvidia-current", "nvidia-current-open"):
            with suppress(HostError):
                version = run(["modinfo", "--field=version", name, "-k", packages.kernel], 60).strip()
                if version.startswith(f"{packages.branch}."):
                    return version
        return None

    fix = "Read /var/lib/dkms/nvidia*/*/build/make.log. A new kernel may need a newer driver_branch."
    if not built():
        packages.build_module(fix)
    version = built()
    if version is None:
        raise HostError(f"no module of branch {packages.branch} was built for kernel {packages.kernel}", fix)
    return version


def _enable_fabric_manager(wanted: DriverRequest) -> None:
    if wanted["switches"] == "infiniband":
        write_text(IB_UMAD, "# Written by gpufleet. Fabric Manager does not start without it.\nib_umad\n")
    systemd.systemctl("enable", FABRIC_MANAGER)


def driver(layout: Layout, wanted: DriverRequest) -> None:
    with _packages(layout, wanted) as packages, audit.recorded(layout, "install the NVIDIA driver"):
        packages.check_driver()
        packages.add_repository()
        _record("installing", packages, packages.wanted["held"])
        with _released(packages):
            packages.install_driver()
            version = _built_version(packages)
            if wanted["switches"]:
                packages.install_fabric_manager(version)
                _enable_fabric_manager(wanted)
        held = packages.hold(version)
        _record("installing", packages, held)
        write_text(NOUVEAU, "blacklist nouveau\noptions nouveau modeset=0\n")
        if shutil.which(packages.initramfs[0]):
            packages.run(packages.initramfs, "taking nouveau out of the initramfs")
        write_text(UNITS / PERSISTENCE, PERSISTENCE_UNIT)
        systemd.systemctl("enable", PERSISTENCE)
        _record("installed", packages, held)
        say(f"driver {version} is installed")


def fabric_manager(layout: Layout, wanted: DriverRequest, version: str, present: bool) -> None:
    """Install and start Fabric Manager, beside a driver that stays as it is."""
    with _packages(layout, wanted) as packages, audit.recorded(layout, f"set up Fabric Manager {version}"):
        over_infiniband = wanted["switches"] == "infiniband"
        if not present or (over_infiniband and not (NVLSM.exists() and shutil.which("ibstat"))):
            packages.check_fabric_manager(None if present else version)
            packages.add_repository()
            with _released(packages) as released:
                packages.install_fabric_manager(None if present else version)
            packages.restore(released)
            packages.hold(version)
        if over_infiniband:
            run(
                ["modprobe", "ib_umad"],
                60,
                fix="Install this kernel's InfiniBand modules: linux-modules-extra on Ubuntu.",
            )
        _enable_fabric_manager(wanted)
        systemd.systemctl("restart", FABRIC_MANAGER)


def fix_source(layout: Layout) -> None:
    with flocked(layout):
        apt_sources.fix()
        say("gpufleet's apt source now agrees with NVIDIA's")


def reboot(layout: Layout) -> None:
    """Reboot after a moment, so that this command can still answer."""
    with flocked(layout):
        audit.note(layout, "reboot")
        say("rebooting")
        run(
            ["systemd-run", "--quiet", "--on-active=2", "--timer-property=AccuracySec=100ms", "systemctl", "reboot"], 60
        )
