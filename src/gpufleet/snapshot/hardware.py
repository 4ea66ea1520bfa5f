"""A host's driver, GPUs and memory, as its probe found them."""

from datetime import UTC, datetime
from typing import Literal

from gpufleet.snapshot.reading import Reading

MPS_SERVER = "nvidia-cuda-mps"
# The largest that NVIDIA sells for screens alone, such as the T1000 and the RTX A1000.
DISPLAY_GPU_MIB = 8192


class Program(Reading):
    """A running process."""

    pid: int
    name: str = ""
    user: str = ""

    def __str__(self) -> str:
        return f"{self.name or 'a process'} (pid {self.pid}{f' of {self.user}' if self.user else ''})"


class GpuProcess(Program):
    mib: int | None = None
    lineage: list[int] = []
    """Itself and its ancestors. Empty in a container, where NVML gives the pids of the machine outside."""
    service: str | None = None
    """The working directory of the service that started it."""
    draws: bool = False
    """It has a graphics context too, as a browser or a compositor has."""


class Remap(Reading):
    pending: bool
    failed: bool


class Fabric(Reading):
    """A GPU's registration with Fabric Manager."""

    state: Literal["not started", "in progress", "completed"]
    error: str | None = None
    health: Literal["healthy", "unhealthy", "limited"] | None = None


class Gpu(Reading):
    """A reading that is None is one that the GPU or the driver lacks, unless `unread` says why it is missing."""

    index: int
    error: str | None = None
    unmeasured: bool = False
    """The error is that it could not be read, not that it is broken."""
    pci: str = ""
    uuid: str = ""
    name: str = ""
    capability: tuple[int, int] = (0, 0)
    total_mib: int = 0
    reserved_mib: int = 0
    """What the driver and its firmware keep. It is no part of `used_mib`."""
    used_mib: int = 0
    mig: bool = False
    compute_mode: Literal["default", "exclusive", "prohibited"] | None = None
    display: bool = False
    """It drives a screen."""
    recovery: Literal["none", "drain", "reset", "reboot"] | None = None
    """What the driver says that it needs now."""
    fabric: Fabric | None = None
    ecc_errors: int | None = None
    """Uncorrected ones, since the driver started."""
    processes: list[GpuProcess] | None = []
    """None where the driver does not list them."""
    remap: Remap | None = None
    retirement_pending: bool | None = None
    persistent: bool | None = None
    throttle_bits: int | None = None
    pcie_lanes: tuple[int, int] | None = None
    """In use, and possible."""
    pcie_replays: int | None = None
    power_limits: tuple[int, int] | None = None
    """In watts: the one in force, and the default."""
    vbios: str | None = None
    nvlinks: list[bool] = []
    on_nvswitch: bool = False
    unread: dict[str, str] = {}

    @property
    def usable(self) -> bool:
        return not self.error and not self.mig

    @property
    def capacity_mib(self) -> int:
        return self.total_mib - self.reserved_mib

    @property
    def free_mib(self) -> int:
        return self.capacity_mib - self.used_mib

    @property
    def exclusive(self) -> bool:
        """It admits one process, and that is not the MPS server, which would admit more."""
        served = any(process.name.startswith(MPS_SERVER) for process in self.processes or [])
        return self.compute_mode == "exclusive" and not served

    @property
    def label(self) -> str:
        return f"GPU {self.index}, {self.name} (compute capability {self.capability[0]}.{self.capability[1]})"


class Driver(Reading):
    error: str | None = None
    fault: Literal["no library", "no module", "mismatch", "lost", "denied", "silent", "failed"] | None = None
    version: str = "0"
    gpus: list[Gpu] = []

    @property
    def working_gpus(self) -> list[Gpu]:
        return [gpu for gpu in self.gpus if not gpu.error]

    @property
    def display_gpus(self) -> list[Gpu]:
        """Those that are there for a screen: lesser than the host's best GPU, and small or showing a desktop."""
        best = max(self.working_gpus, key=lambda gpu: gpu.total_mib, default=None)
        return [
            gpu
            for gpu in self.working_gpus
            if best
            and not gpu.mig
            and 2 * gpu.total_mib <= best.total_mib
            and (gpu.total_mib <= DISPLAY_GPU_MIB or (gpu.display and not best.display))
        ]


class Xid(Reading):
    pci: str
    number: int
    of_switch: bool = False
    time: int | None = None
    meaning: str | None = None
    """None for one that agent/probe/xids.py does not have."""
    needs_reboot: bool = False

    def is_same(self, other: "Xid") -> bool:
        """The time of the boot, from which its time is counted, moves a little as the clock is corrected."""
        apart = abs((self.time or 0) - (other.time or 0))
        return (self.pci, self.number) == (other.pci, other.number) and apart <= 2

    def __str__(self) -> str:
        name = f"{'fatal S' * self.of_switch}Xid {self.number}{f' ({self.meaning})' if self.meaning else ''}"
        when = f" at {datetime.fromtimestamp(self.time, UTC):%Y-%m-%d %H:%M} UTC" if self.time else ""
        return f"{name} in the kernel log{when}"


class FabricManager(Reading):
    running: bool
    version: str | None
    started: int | None = None


class Nvidia(Reading):
    """What the kernel tells without NVML."""

    module_version: str | None = None
    nouveau: bool = False
    persistence_daemon: bool = False
    gpus_on_bus: list[str] = []
    old_displays: list[str] = []
    """Those of them that the driver of the others may not run."""
    switches: Literal["pci", "infiniband"] | None = None
    """How its NVSwitches are managed."""
    fabric_manager: FabricManager | None = None
    """None on a host without NVSwitch."""
    in_container: bool = False


class Space(Reading):
    total: int
    available: int


class Limits(Reading):
    """None stands for unlimited."""

    files: int | None = None
    processes: int | None = None
    locked_memory: int | None = None
    files_open: int = 0


class Resources(Reading):
    memory: Space
    shm: Space | None
    login_limits: Limits | None
    infiniband: bool = False


def numbered(gpus: list[Gpu]) -> str:
    return f"GPU {','.join(str(gpu.index) for gpu in gpus)}"
