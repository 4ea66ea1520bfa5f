"""One service of one host: as the inventory declares it, and as the plan places it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeGuard, cast

from typing_extensions import TypeVar

from gpufleet.agent.core.layout import Layout
from gpufleet.agent.protocol.results import Interpreter
from gpufleet.services.base.process import Process
from gpufleet.settings import ModelRef, with_port
from gpufleet.snapshot.hardware import Gpu
from gpufleet.snapshot.host import Listener
from gpufleet.snapshot.models import ModelSize
from gpufleet.snapshot.releases import MemoryLimit
from gpufleet.stacks.lock import Lockfile

if TYPE_CHECKING:
    from gpufleet.services.base.service import Service

Spec = TypeVar("Spec", bound="Service", default="Service", covariant=True)
Kind = TypeVar("Kind", bound="Service")


@dataclass(eq=False)
class DeclaredService(Generic[Spec]):
    """A service as the inventory has it."""

    host: str
    place: str
    spec: Spec
    managed: bool
    upstreams: list[DeclaredService] = field(default_factory=list, repr=False)
    clients: list[DeclaredService] = field(default_factory=list, repr=False)
    members: list[DeclaredService] = field(default_factory=list, repr=False)

    @property
    def name(self) -> str:
        return self.spec.name


ServicesByKind = dict[type["Service"], list[DeclaredService]]


def declared_of_kind(directory: ServicesByKind, kind: type[Kind]) -> list[DeclaredService[Kind]]:
    """The fleet's services of that class, or of any that derives from it."""
    found = [one for exact, services in directory.items() if issubclass(exact, kind) for one in services]
    return cast("list[DeclaredService[Kind]]", found)


@dataclass
class Pin:
    """The commit of a hub model. It is None until a host has asked the hub."""

    commit: str | None


@dataclass(frozen=True)
class Link:
    ip: str
    interface: str | None


@dataclass(eq=False)
class PlannedService(Generic[Spec]):
    """A service with its ports, addresses and GPUs. Of a host that did not answer, less is known."""

    host: str
    spec: Spec
    managed: bool
    workspace: Path
    layout: Layout
    ports: dict[str, int]
    bind: str
    address: str | None
    """What its clients connect to."""
    examined: bool = False
    maintenance: bool = False
    ignored: Collection[str] = ()
    """The checks that its host ignores."""
    listener: Listener | None = None
    foreign_ports: dict[str, str] = field(default_factory=dict)
    """Those of its other ports that another user's program holds, by key, with the holder."""
    stack: Path = Path()
    lock: Lockfile | None = None
    gpus: list[Gpu] = field(default_factory=list)
    sizes: dict[ModelRef, ModelSize] = field(default_factory=dict)
    pins: dict[ModelRef, Pin] = field(default_factory=dict)
    memory_limit: MemoryLimit | None = None
    process: Process | None = None
    upstreams: list[PlannedService] = field(default_factory=list, repr=False)
    clients: list[PlannedService] = field(default_factory=list, repr=False)
    members: list[PlannedService] = field(default_factory=list, repr=False)
    """Where its replica spans hosts, the service on each: the head, and then the followers."""
    link: Link | None = None
    """How the other members reach it."""

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def label(self) -> str:
        return f"{self.name} on {self.host}"

    @property
    def port(self) -> int:
        return self.ports["port"]

    @property
    def url(self) -> str:
        return f"{self.spec.scheme}://{with_port(self.address or '?', self.port)}"

    @property
    def files(self) -> Path:
        return self.layout.service_files(self.name)

    @property
    def work(self) -> Path:
        return self.layout.work(self.name)

    @property
    def interpreter(self) -> Interpreter:
        """Its stack's Python, for a trial that runs as it does."""
        python, stack = f"{self.stack}/bin/python", str(self.stack)
        return {
            "python": python,
            "stack": stack,
            "accelerator": "cuda" if self.gpus else "cpu",
            "user": self.layout.user,
        }

    def secret_file(self, name: str) -> Path:
        return self.layout.secret(self.name, name)


Peer = TypeVar("Peer", DeclaredService, PlannedService)


def is_kind(service: PlannedService, kind: type[Kind]) -> TypeGuard[PlannedService[Kind]]:
    return isinstance(service.spec, kind)


def of_kind(services: Iterable[PlannedService], kind: type[Kind]) -> list[PlannedService[Kind]]:
    return [service for service in services if is_kind(service, kind)]
