"""The machine around a host's GPUs: RDMA ports, the PCI bus, memory and the clock."""

from gpufleet.snapshot.reading import Reading


class RdmaPort(Reading):
    device: str
    port: int = 1
    board: str = ""
    """The same for adapters of one model."""
    firmware: str = ""
    pci: str | None = None
    """None for a device in software, such as Soft-RoCE."""
    link_layer: str = "InfiniBand"
    state: str = "ACTIVE"
    physical_state: str = "LinkUp"
    gbps: float = 0
    role: str | None = None
    """What it is for, if not for jobs."""
    has_traffic: bool = False
    """It has carried data since its counters were reset."""
    errors: dict[str, int] = {}

    @property
    def name(self) -> str:
        return self.device if self.port == 1 else f"{self.device} port {self.port}"

    @property
    def is_up(self) -> bool:
        return self.state == "ACTIVE"

    @property
    def card(self) -> str:
        """mlx5 makes a device of each port, and each is a function of one PCI device."""
        return self.pci.rpartition(".")[0] if self.pci else self.device


class PciDevice(Reading):
    """A GPU, an RDMA adapter, or a bridge above one."""

    above: list[str] = []
    """The bridges on its way, the root port first."""
    numa_node: int | None = None
    lanes: tuple[int, int] | None = None
    """Of an RDMA adapter: in use, and possible."""
    errors: dict[str, int] = {}
    """AER's totals: correctable, nonfatal and fatal."""
    redirects: bool | None = False
    """Whether ACS sends traffic between peers up to the CPU. None where that may not be read."""


class MemoryErrors(Reading):
    controller: str
    corrected: int = 0
    uncorrected: int = 0
    modules: list[str] = []
    """The labels of those that have errors."""


class Clock(Reading):
    began: float
    ended: float
    """The host's time at the start and the end of its probe."""
    synchronized: bool | None = None
    ahead: float = 0
    """The least by which it is ahead of the control machine's, which fills this in. Negative if it is behind."""

    def compare(self, asked: float, answered: float) -> None:
        """The probe ran between those two times, so a slow connection cannot pass for an offset."""
        self.ahead = max(0, self.ended - answered) + min(0, self.began - asked)


class Platform(Reading):
    virtual: bool = False
    numa_nodes: dict[str, bool] = {}
    """Whether each has memory, by its number."""
    peer_memory: str | None = None
    """What lets an RDMA adapter reach the memory of a GPU."""
    memory_errors: list[MemoryErrors] = []


def bus_address(pci: str) -> str:
    """NVML writes 00000000:3B:00.0 for the kernel's 0000:3b:00.0."""
    domain, _, rest = pci.lower().partition(":")
    return f"{domain.lstrip('0').zfill(4)}:{rest}"


def fabric_ports(ports: list[RdmaPort]) -> list[RdmaPort]:
    """Those that are up for jobs. Beside InfiniBand, the ports on Ethernet are a front end's or a storage's."""
    up = [port for port in ports if port.is_up and not port.role]
    return [port for port in up if port.link_layer == "InfiniBand"] or up
