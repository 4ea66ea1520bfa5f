"""Whether a host needs a change of its driver, and what forbids it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from packaging.version import Version

from gpufleet.agent.protocol.driver import WantedDriver
from gpufleet.errors import PlanProblem
from gpufleet.fleet.host import FleetHost
from gpufleet.fleet.stacks import Locks
from gpufleet.plan.driver_choice import Choice
from gpufleet.plan.no_gpu import known_complaint, no_gpu
from gpufleet.plan.occupancy import BYSTANDERS, is_idle
from gpufleet.plan.stack import least_driver
from gpufleet.snapshot.host import Snapshot
from gpufleet.snapshot.system import System

NVIDIA_REPOSITORIES = "https://developer.download.nvidia.com/compute/cuda/repos"
# Their programs draw the login screen.
GREETERS = ("gdm", "Debian-gdm", "lightdm", "sddm")
BY_HAND = "Install the driver by hand."
FROM_NVIDIA = 'Set "driver_source": "nvidia".'

Action = Literal["nothing", "install", "fabric manager", "reboot", "fix source"]


@dataclass(frozen=True)
class DriverPlan:
    action: Action
    summary: str
    wanted: WantedDriver | None = None
    problems: list[PlanProblem] = field(default_factory=list)

    @property
    def needs_change(self) -> bool:
        return self.action != "nothing"


def _fabric_parts(snapshot: Snapshot, version: str = "") -> str:
    others = ", nvlsm, infiniband-diags and the module ib_umad" if snapshot.nvidia.switches == "infiniband" else ""
    return f"Fabric Manager {version}".strip() + others


def _unfinished(choice: Choice, snapshot: Snapshot) -> tuple[Action, str] | None:
    driver, record = snapshot.driver, choice.system.record
    if record and record.state == "installing":
        is_another = record.boot != snapshot.boot and not driver.version.startswith(
            f"{record.branch or choice.branch}."
        )
        by_hand = not driver.error and (choice.system.runfile or is_another)
        return None if by_hand else ("install", "an earlier install did not finish")
    if record and record.boot == snapshot.boot:
        return "reboot", "its new driver is installed, and not loaded yet"
    return None


def _would_differ(choice: Choice, asked_for: str, installed: str) -> bool:
    """An install would bring the module that the kernel asks for, and not again the one that is there."""
    if asked_for != "another branch":
        return choice.modules == asked_for
    is_settled = choice.system.record and not choice.settings.driver_branch
    return not is_settled and not installed.startswith(f"{choice.branch}.")


def _without_gpus(choice: Choice, least: Version, snapshot: Snapshot) -> tuple[Action, str] | None:
    """None where neither an install nor a reboot is known to help."""
    driver, module, known = snapshot.driver, snapshot.kernel_module, known_complaint(snapshot)
    if driver.fault == "mismatch":
        return "reboot", "its libraries are not of the loaded module's version"
    if driver.fault == "failed":
        return None
    if known and known.asks_for and _would_differ(choice, known.asks_for, module.version):
        return "install", f"its module does not run its GPUs ({module.complaint})"
    if driver.fault == "no library":
        return "install", str(driver.error)
    if snapshot.nvidia.module_version or not driver.error:
        return None
    if not module.installed:
        return "install", f"it has no module for kernel {module.kernel}" if module.kernel else driver.error
    if re.fullmatch(r"\d+(\.\d+)*", module.version) and Version(module.version) < least:
        return "install", f"driver {module.version} is too old"
    # Someone else's install may only lack its reboot, which also takes the GPUs from nouveau.
    is_tried = choice.system.record or (module.complaint and not snapshot.nvidia.nouveau)
    return None if is_tried else ("reboot", "its module is installed, and not loaded yet")


def _needs(choice: Choice, snapshot: Snapshot) -> tuple[Action, str] | None:
    driver, manager = snapshot.driver, snapshot.nvidia.fabric_manager
    least = max(choice.needed, Version(str(choice.settings.driver_branch or 0)))
    if driver.fault in ("silent", "denied", "lost"):
        return None
    if unfinished := _unfinished(choice, snapshot):
        return unfinished
    if not driver.error and Version(driver.version) < least:
        return "install", f"driver {driver.version} is too old"
    if not driver.gpus:
        return _without_gpus(choice, least, snapshot)
    if manager and (not manager.running or manager.version not in (None, driver.version)):
        return "fabric manager", f"its NVSwitch needs {_fabric_parts(snapshot, driver.version)}"
    if choice.system.stale_source and snapshot.root:
        return "fix source", "gpufleet's apt source clashes with the one that NVIDIA's cuda-keyring brings"
    return "nothing", f"driver {driver.version} works and suffices"


def _source_objections(choice: Choice, snapshot: Snapshot, action: Action) -> Iterator[tuple[str, str]]:
    system, manager = choice.system, snapshot.nvidia.fabric_manager
    is_there = manager and manager.version == snapshot.driver.version and snapshot.nvidia.switches != "infiniband"
    only_starts = action == "fabric manager" and is_there
    if system.distribution is None or snapshot.machine != "Linux x86_64":
        yield f"gpufleet installs no driver on {system.names[0]} {system.version}, {snapshot.machine}", BY_HAND
    elif choice.settings.driver_source == "distribution" and system.distribution.startswith("rhel"):
        yield 'only Debian and Ubuntu have "driver_source": "distribution"', FROM_NVIDIA
    elif choice.of_debian and manager and not only_starts:
        yield f"its NVSwitch needs {_fabric_parts(snapshot)}, which Debian does not have", FROM_NVIDIA


def _install_objections(choice: Choice) -> Iterator[tuple[str, str]]:
    system, on_ubuntu = choice.system, choice.system.names[0] == "ubuntu"
    if (key := system.unenrolled_key) and not (on_ubuntu and choice.settings.driver_source == "distribution"):
        fix = f"Have dkms make the key, run `mokutil --import {key}`, and confirm it at the console while it boots."
        signed = ' Or set "driver_source": "distribution", for Ubuntu\'s signed modules.' if on_ubuntu else ""
        yield f"Secure Boot is on and {key} is not enrolled, so the module would not load", fix + signed
    if system.runfile:
        yield "it has a driver from a .run file, which packages conflict with", "Run nvidia-uninstall first."


def _host_objections(snapshot: Snapshot, system: System) -> Iterator[tuple[str, str]]:
    if not snapshot.root:
        yield "changing the driver needs root", 'Log in as root, or set "_sudo": True.'
    if snapshot.nvidia.in_container or not snapshot.systemd:
        yield "it is a container, or runs no systemd", "Install the driver on the machine itself, by hand."
    users = {
        one.pid: str(one)
        for one in [*system.users, *(one for gpu in snapshot.driver.gpus for one in gpu.processes or [])]
        if not one.name.startswith(BYSTANDERS) and one.user not in GREETERS
    }
    if users or not all(map(is_idle, snapshot.driver.working_gpus)):
        fix = 'End that first. A deploy with "maintenance": True drains and stops gpufleet\'s own services.'
        yield f"its GPUs are in use{' by ' * bool(users)}{', '.join(list(users.values())[:5])}", fix


def _install_summary(choice: Choice, snapshot: Snapshot) -> str:
    fabric = f", and {_fabric_parts(snapshot)}" if snapshot.nvidia.fabric_manager else ""
    left_out = ", ".join(f"10de:{device:04x}" for device in dict.fromkeys(choice.left_out))
    return f"{choice}{fabric}{f' (which leaves the old GPU {left_out} without a driver)' if left_out else ''}"


def plan_driver(host: FleetHost, locks: Locks, snapshot: Snapshot, system: System) -> DriverPlan:
    settings = host.settings
    if settings.device == "cpu" or ((settings.device == "auto" or host.needs_no_gpu) and not system.devices):
        return DriverPlan("nothing", "it uses no GPU")
    choice = Choice(settings, system, snapshot.nvidia, least_driver(locks, host, snapshot))
    needs = _needs(choice, snapshot)
    if needs is None:
        return DriverPlan("nothing", "it has a driver", problems=[no_gpu(snapshot, str(choice.needed))])
    action, summary = needs
    if action in ("nothing", "fix source"):
        return DriverPlan(action, summary)

    placement_errors = list(_host_objections(snapshot, system))
    if action == "reboot":
        summary += ", so it needs a reboot"
    else:
        placement_errors += _source_objections(choice, snapshot, action)
    if action == "install":
        summary += f", so it needs {_install_summary(choice, snapshot)}"
        placement_errors += [*choice.placement_errors(), *_install_objections(choice)]
    wanted: WantedDriver = {
        "source": settings.driver_source,
        "distribution": system.distribution or "",
        "repository": f"{settings.driver_repository or NVIDIA_REPOSITORIES}/{system.distribution}/x86_64",
        "kernel": system.kernel,
        "branch": choice.branch,
        "least": choice.branches[0],
        "most": choice.branches[1],
        "modules": choice.modules,
        "switches": (snapshot.nvidia.switches or "pci") if snapshot.nvidia.fabric_manager else None,
    }
    return DriverPlan(
        action,
        summary,
        wanted,
        [PlanProblem("driver.module", *placement_error) for placement_error in placement_errors],
    )
