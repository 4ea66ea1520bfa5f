"""What one host is, as its probe found it."""

from functools import cached_property
from typing import Any, Literal

from pydantic import BaseModel

from gpufleet.agent.layout import SERVICE_VARIABLE, Layout
from gpufleet.fleet.settings import is_wildcard


class Card(BaseModel):
    index: int
    error: str | None = None
    uuid: str = ""
    name: str = ""
    capability: tuple[int, int] = (0, 0)
    total_mib: int = 0
    used_mib: int = 0
    mig: bool = False


class Driver(BaseModel):
    error: str | None = None
    version: str = "0"
    cards: list[Card] = []


class Listener(BaseModel):
    address: str
    port: int
    uid: int
    pid: int | None = None
    command: list[str] = []
    env: dict[str, str] | None = None
    cwd: str | None = None

    def overlaps(self, address: str, port: int) -> bool:
        return port == self.port and (address == self.address or is_wildcard(address) or is_wildcard(self.address))

    @property
    def holder(self) -> str:
        """Without its arguments, which may hold secrets."""
        return (
            f"{self.command[0].split()[0]} (pid {self.pid})"
            if any(self.command[:1])
            else f"a process of uid {self.uid}"
        )


class Bindable(BaseModel):
    ip: str | None = None
    error: str | None = None


class Disk(BaseModel):
    path: str
    free: int
    device: int


class ModelState(BaseModel):
    fault: str | None
    replace: bool
    """Whether a deploy mends the fault."""


class Extensions(BaseModel):
    ops: list[str]
    accelerator: str
    built_for_torch: str
    built_for_cuda: str
    torch: str
    torch_cuda: str


class Proof(BaseModel):
    """The error of each package that did not import, and of each op that did not load."""

    imports: dict[str, str]
    ops: dict[str, str]


class Change(BaseModel):
    package: str | None
    message: str


class Build(BaseModel):
    """What DeepSpeed's ops are built for."""

    accelerator: Literal["cpu", "cuda"]
    ops: list[str]
    architectures: list[str]
    cpu_type: str | None


class InstalledStack(BaseModel):
    id: str
    name: str
    lock_digest: str
    build: Build
    count: int
    changes: list[Change]
    extensions: Extensions | None
    proof: Proof | None = None


class Distribution(BaseModel):
    name: str
    version: str
    requires: list[str]


class Environment(BaseModel):
    """The one that `python` names on an unmanaged host."""

    missing: bool = False
    python: str = ""
    packages: list[Distribution] = []
    extensions: Extensions | None = None
    proof: Proof | None = None


class SeenService(BaseModel):
    manager: str
    state: Literal["running", "restarting", "stopped"]
    pid: int | None
    uptime: float | None
    exits: list[str]
    """Why it ended each time in the last ten minutes, since someone last started it."""
    enabled: bool
    overrides: list[str]
    env: dict[str, str] | None
    definition: str | None
    digest: str | None
    outdated: bool = False
    files: dict[str, str | None]
    compared_secrets: list[str] = []
    stale_secrets: list[str]


class ReleasedService(BaseModel):
    name: str
    gpus: list[str]
    allotted_ports: dict[str, tuple[int, int]]
    """For each port that gpufleet chose, the one that was wanted and the one that was given."""


class Release(BaseModel):
    id: str
    stack: str
    addresses: dict[str, str]
    services: list[ReleasedService]


class Snapshot(BaseModel):
    paths: dict[str, Any]
    root: bool
    login: str
    login_uid: int
    service_uid: int | None
    ssh_address: str | None
    machine: str
    glibc: str | None
    cpu_type: str
    systemd: bool
    deep: bool = False
    errors: dict[str, str] = {}
    """Why a part below could not be read. That part then has its empty default."""
    driver: Driver = Driver(error="the NVIDIA driver did not answer")
    listeners: list[Listener] = []
    addresses: dict[str, Bindable] = {}
    disks: list[Disk] = []
    models: dict[str, ModelState] = {}
    installed: bool = False
    release: Release | None = None
    stack: InstalledStack | None = None
    built_stacks: list[str] = []
    cached: list[str] = []
    services: dict[str, SeenService] = {}
    environment: Environment | None = None

    @cached_property
    def layout(self) -> Layout:
        return Layout(**self.paths)

    def is_ours(self, listener: Listener) -> bool:
        if listener.env is not None:
            return listener.env.get(SERVICE_VARIABLE, "").startswith(f"{self.layout.var}/")
        # Root in a container may not read other users' processes.
        return listener.uid == self.service_uid and any(service.pid for service in self.services.values())

    def remembered(self, service: str) -> ReleasedService | None:
        return next((found for found in (self.release.services if self.release else []) if found.name == service), None)
