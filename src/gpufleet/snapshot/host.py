"""What one host is, as its probe found it."""

from functools import cached_property

from pydantic import Field

from gpufleet.agent.core.layout import SERVICE_VARIABLE, Layout
from gpufleet.settings import ModelRef, is_wildcard
from gpufleet.snapshot.hardware import Driver, Limits, Nvidia, Resources, Xid
from gpufleet.snapshot.kernel_module import KernelModule
from gpufleet.snapshot.models import ModelSize, ModelState
from gpufleet.snapshot.platform import Clock, PciDevice, Platform, RdmaPort
from gpufleet.snapshot.reading import Reading
from gpufleet.snapshot.records import Acceptance, Firewall, History, HostState, Lease, Placement, Withdrawal
from gpufleet.snapshot.releases import Release, ReleasedService, SeenService
from gpufleet.snapshot.stacks import Environment, InstalledStack, Runtime
from gpufleet.snapshot.tooling import BuildLocks, HostToolkit


class Listener(Reading):
    address: str
    port: int
    uid: int
    pid: int | None = None
    command: list[str] = []
    env: dict[str, str] | None = None
    cwd: str | None = None
    limits: Limits | None = None

    def overlaps(self, address: str, port: int) -> bool:
        return port == self.port and (address == self.address or is_wildcard(address) or is_wildcard(self.address))

    @property
    def holder(self) -> str:
        """Name its process, without the arguments, which may hold secrets."""
        return (
            f"{self.command[0].split()[0]} (pid {self.pid})"
            if any(self.command[:1])
            else f"a process of uid {self.uid}"
        )


class Bindable(Reading):
    ip: str | None = None
    error: str | None = None


class Disk(Reading):
    path: str
    free: int
    device: int
    read_only: bool = False


class Paths(Reading):
    prefix: str = Field(pattern="^/")
    user: str
    models_dir: str | None = None


class Snapshot(Reading):
    paths: Paths
    root: bool
    login: str
    login_uid: int
    service_uid: int | None
    ssh_address: str | None
    machine: str
    glibc: str | None
    cpu_type: str
    systemd: bool
    nftables: bool = False
    boot: str = ""
    deep: bool = False
    errors: dict[str, str] = {}
    """Why a part below could not be read. That part then has its empty default."""
    driver: Driver = Driver(error="the NVIDIA driver did not answer", fault="silent")
    nvidia: Nvidia = Nvidia()
    kernel_module: KernelModule = KernelModule()
    xids: list[Xid] = []
    resources: Resources | None = None
    clock: Clock | None = None
    platform: Platform = Platform()
    rdma: list[RdmaPort] = []
    pci: dict[str, PciDevice] = {}
    """By address. Like the two before it, it is read only of a host that is validated."""
    listeners: list[Listener] = []
    addresses: dict[str, Bindable] = {}
    disks: list[Disk] = []
    models: dict[str, ModelState] = {}
    installed: bool = False
    release: Release | None = None
    stack: InstalledStack | None = None
    """The host's own."""
    stacks: dict[str, InstalledStack] = {}
    """All that the current release needs, by id."""
    built_stacks: list[str] = []
    cached: list[str] = []
    services: dict[str, SeenService] = {}
    environment: Environment | None = None
    interfaces: dict[str, str] = {}
    toolkits: list[HostToolkit] = []
    wheels: list[str] = []
    build_locks: BuildLocks = BuildLocks()
    state: HostState = HostState()
    history: History = History()
    lease: Lease = Lease()
    acceptance: Acceptance | None = None
    firewall: Firewall | None = None
    placements: dict[str, Placement] = {}
    withdrawn: dict[str, Withdrawal] = {}

    @property
    def quarantined(self) -> bool:
        """Its onboarding was refused, or is unfinished. Only that, which holds the lease, may start a checked host."""
        state = self.acceptance.state if self.acceptance else "accepted"
        return state != "accepted" and not (state == "checked" and self.lease.ours)

    @property
    def is_between_releases(self) -> bool:
        """A switch away from its last good release did not end."""
        return bool(self.release and self.history.good and self.release.id != self.history.good)

    @property
    def distinct_disks(self) -> list[Disk]:
        return list({disk.device: disk for disk in reversed(self.disks)}.values())

    @property
    def runtime(self) -> Runtime:
        return self.stack or self.environment or Runtime()

    def size_of(self, model: ModelRef) -> ModelSize:
        state = self.models.get(model.label)
        return (state and state.size) or ModelSize(error=(state and state.fault) or "its files were not examined")

    @cached_property
    def layout(self) -> Layout:
        return Layout(**self.paths.model_dump())

    def is_ours(self, listener: Listener) -> bool:
        if listener.env is not None:
            # Any user can give a process that variable, and would then be sent keys.
            users = {self.service_uid, *(service.uid for service in self.services.values())} - {None}
            is_marked = listener.env.get(SERVICE_VARIABLE, "").startswith(f"{self.layout.var}/")
            return is_marked and (listener.uid in users or (not self.root and listener.uid == self.login_uid))
        # Root in a container may not read other users' processes.
        return listener.uid == self.service_uid and any(service.pid for service in self.services.values())

    def remembered(self, service: str) -> ReleasedService | None:
        return next((found for found in (self.release.services if self.release else []) if found.name == service), None)
