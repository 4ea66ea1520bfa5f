"""Which branch and which modules a host's GPUs can take."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from packaging.version import Version

from gpufleet.agent.probe.kernel import BLACKWELL, MAXWELL, TURING
from gpufleet.fleet.host import HostSettings
from gpufleet.snapshot.hardware import Nvidia
from gpufleet.snapshot.system import System

DEFAULT_BRANCH = 580
# Of NVIDIA's repositories that begin after the default.
FIRST_BRANCHES = {"debian13": 590}
LAST_BRANCH_BEFORE_TURING = 580
FIRST_BLACKWELL_BRANCH = 570
# Before it, the open modules were not NVIDIA's default, and at first refused GeForce GPUs.
OPEN_DEFAULT_BRANCH = 560
# From this branch there are no proprietary modules, and Fabric Manager has packages and versions of its own.
OPEN_ONLY_BRANCH = 620
OLDEST, NEWEST = 525, 999


@dataclass(frozen=True)
class Choice:
    settings: HostSettings
    system: System
    nvidia: Nvidia
    needed: Version
    """By its stack."""

    @property
    def of_debian(self) -> bool:
        """Debian's own packages, of which each release has one branch."""
        return self.settings.driver_source == "distribution" and self.system.names[0] == "debian"

    @property
    def _first(self) -> int:
        of_nvidia = self.settings.driver_source == "nvidia"
        return FIRST_BRANCHES.get(self.system.distribution or "", OLDEST) if of_nvidia else OLDEST

    @property
    def branch(self) -> int:
        """The one that is asked for first. The host takes another from `branches` if its repository lacks it."""
        return self.settings.driver_branch or max(DEFAULT_BRANCH, self._first)

    @property
    def left_out(self) -> list[int]:
        """Old GPUs that the others' driver does not run, and that do not hold those back."""
        devices, newest = self.system.devices, max(self.system.devices, default=0)
        needs_open = newest >= BLACKWELL or self.settings.driver_modules == "open"
        drops_old = newest >= TURING and (needs_open or self.branch > LAST_BRANCH_BEFORE_TURING)
        return [
            device
            for device in devices
            if device < MAXWELL <= newest or (drops_old and device < TURING and device in self.system.displays)
        ]

    @property
    def _span(self) -> tuple[int, int]:
        """The oldest and the newest of the GPUs that count."""
        devices = [device for device in self.system.devices if device not in self.left_out] or [TURING]
        return min(devices), max(devices)

    @property
    def modules(self) -> Literal["open", "proprietary"]:
        if self.settings.driver_modules != "auto":
            return self.settings.driver_modules
        oldest, newest = self._span
        is_early = self.branch < OPEN_DEFAULT_BRANCH or (self.of_debian and not self.settings.driver_branch)
        return "proprietary" if oldest < TURING or (is_early and newest < BLACKWELL) else "open"

    @property
    def branches(self) -> tuple[int, int]:
        """The least and the most that will do."""
        if self.settings.driver_branch:
            return self.branch, self.branch
        oldest, newest = self._span
        least = max(self.needed.major, FIRST_BLACKWELL_BRANCH if newest >= BLACKWELL else OLDEST)
        if oldest < TURING:
            return least, LAST_BRANCH_BEFORE_TURING
        return least, OPEN_ONLY_BRANCH - 1 if self.nvidia.fabric_manager or self.modules == "proprietary" else NEWEST

    def _gpu_placement_errors(self) -> Iterator[tuple[str, str]]:
        (oldest, newest), branch = self._span, self.branch
        if not self.system.devices:
            yield "there is no NVIDIA GPU on its PCI bus", 'Check that the GPUs are seated, or set "device": "cpu".'
        elif oldest < MAXWELL:
            yield "its GPUs are from before Maxwell, which no current driver runs", 'Set "device": "cpu".'
        elif oldest < TURING and newest >= BLACKWELL:
            yield "no module runs both Blackwell and GPUs from before Turing", "Take one kind out."
        elif oldest < TURING and self._first > LAST_BRANCH_BEFORE_TURING:
            message = f"NVIDIA's repository for {self.system.distribution} has no branch that still runs its GPUs"
            yield message, 'Set "driver_source": "distribution".'
        elif oldest < TURING and branch > LAST_BRANCH_BEFORE_TURING:
            yield f"branch {branch} has dropped its GPUs", f"Set driver_branch to {LAST_BRANCH_BEFORE_TURING}."
        elif oldest < TURING and self.modules == "open":
            yield "the open modules do not run GPUs from before Turing", "Remove driver_modules."
        elif self.modules == "proprietary" and (newest >= BLACKWELL or branch >= OPEN_ONLY_BRANCH):
            yield f"there are no proprietary modules of branch {branch} for its GPUs", "Remove driver_modules."
        elif newest >= BLACKWELL and branch < FIRST_BLACKWELL_BRANCH:
            yield f"its GPUs need branch {FIRST_BLACKWELL_BRANCH} or later", "Raise driver_branch."
        elif branch < self._first:
            message = f"NVIDIA's repository for {self.system.distribution} begins at branch {self._first}"
            yield message, 'Remove driver_branch, or set "driver_source": "distribution".'

    def placement_errors(self) -> Iterator[tuple[str, str]]:
        yield from self._gpu_placement_errors()
        if self.needed.major > self.branch:
            yield f"its stack needs driver {self.needed}, and driver_branch is {self.branch}", "Raise driver_branch."
        if self.nvidia.fabric_manager and self.branch >= OPEN_ONLY_BRANCH:
            yield f"gpufleet cannot install Fabric Manager for branch {self.branch}", "Lower driver_branch."

    def __str__(self) -> str:
        if self.settings.driver_source == "nvidia":
            return f"branch {self.branch} with {self.modules} modules"
        branch = f" of branch {self.settings.driver_branch}" if self.settings.driver_branch else ""
        return f"{self.system.names[0].capitalize()}'s driver{branch} with {self.modules} modules"
