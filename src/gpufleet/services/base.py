"""What every kind of service provides, and what it is given."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from pydantic import model_validator

from gpufleet.agent.core.layout import SERVICE_VARIABLE, Layout
from gpufleet.agent.protocol.releases import TrialCall
from gpufleet.errors import PlanProblem
from gpufleet.services.archives import Archive
from gpufleet.services.memory import Need
from gpufleet.services.obstacles import Obstacle
from gpufleet.settings import Count, Gpus, Invalid, ModelRef, Name, Port, Seconds, Secret, Settings, Text, Variable
from gpufleet.snapshot.hardware import Gpu
from gpufleet.snapshot.host import Listener
from gpufleet.snapshot.models import ModelSize
from gpufleet.snapshot.releases import MemoryLimit
from gpufleet.stacks.lock import Lockfile

LOOPBACK = "127.0.0.1"
RESERVED_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "Use gpus or gpu_count.",
    "CUDA_DEVICE_ORDER": "Use gpus, whose ids are those of nvidia-smi.",
    SERVICE_VARIABLE: "Remove it.",
    "GPUFLEET_GPU_IDS": "Remove it.",
}


@dataclass(eq=False)
class DeclaredService:
    """A service as the inventory has it."""

    host: str
    place: str
    spec: Service
    managed: bool
    upstreams: list[DeclaredService] = field(default_factory=list, repr=False)
    clients: list[DeclaredService] = field(default_factory=list, repr=False)

    @property
    def name(self) -> str:
        return self.spec.name


ServicesByKind = dict[type["Service"], list[DeclaredService]]


@dataclass(frozen=True)
class Trial:
    """A call to a function of agent/trials, made on the host `on`."""

    on: str
    action: str
    arguments: dict[str, Any]
    timeout: int
    checks: tuple[str, ...] = ()
    """Those that read it. A validation does not make it if the service's host ignores them all."""
    also_for: tuple[PlannedService, ...] = ()
    """Other services whose checks read it, and whose hosts must ignore them too."""
    with_hosts: tuple[str, ...] = ()
    """All that take part in a trial that several hosts make together."""

    def to_json(self) -> TrialCall:
        return {"action": self.action, "arguments": self.arguments, "timeout": self.timeout}


@dataclass(frozen=True)
class Reload:
    """Files that a running service reads again when `command` runs, as its user and with $MAINPID set."""

    files: dict[str, str]
    command: tuple[str, ...] = ("/bin/sh", "-c", 'kill -HUP "$MAINPID"')


@dataclass(frozen=True)
class Process:
    """systemd units and supervisord programs are two renderings of this."""

    command: list[str]
    env: dict[str, str]
    files: dict[str, str]
    by_index: bool = False
    """It takes no UUIDs, so its GPUs' indexes are looked up at each start. launchers/await_gpus.py says how."""
    reload: Reload | None = None


@dataclass(frozen=True)
class GpuRequest:
    ids: list[int | str] | None = None
    count: int = 0
    shared: bool = False
    given_as: str | None = None


@dataclass
class Pin:
    """The commit of a hub model. It is None until a host has asked the hub."""

    commit: str | None


@dataclass(eq=False)
class PlannedService:
    """A service with its ports, addresses and GPUs. Of a host that did not answer, less is known."""

    host: str
    spec: Service
    managed: bool
    workspace: Path
    layout: Layout
    ports: dict[str, int]
    bind: str
    address: str | None
    """What its callers connect to."""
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
        address = self.address or "?"
        return f"http://[{address}]:{self.port}" if ":" in address else f"http://{address}:{self.port}"

    @property
    def files(self) -> Path:
        return self.layout.service_files(self.name)

    @property
    def work(self) -> Path:
        return self.layout.work(self.name)

    def secret_file(self, name: str) -> Path:
        return self.layout.secret(self.name, name)


Peer = TypeVar("Peer", DeclaredService, PlannedService)
# The result of a service's trial, by label, if it was made.
Tried = Callable[[PlannedService, str], dict[str, Any] | None]


class Service(Settings):
    """A kind's settings, and what follows from them."""

    kind: ClassVar[str]
    inventory_key: ClassVar[str]
    several: ClassVar[bool] = False
    default_port: ClassVar[int]
    reserved_flags: ClassVar[dict[str, str]] = {}
    """Flags that `args` may not set, each with the key to use."""
    makes_keys: ClassVar[bool] = False
    retry_line: ClassVar[str | None] = None
    """What it logs each time that a worker of its own dies, while it stays up itself."""
    start_needs: ClassVar[tuple[str, ...]] = ()
    """Checks whose failure keeps it from opening its port."""
    other_ports_bind: ClassVar[str] = LOOPBACK
    extra: ClassVar[str | None] = None
    """The optional part of a stack's lock that it needs."""
    ops: ClassVar[tuple[str, ...]] = ()
    """The ops of DeepSpeed that it loads on a GPU."""

    name: Name
    stack: Text | None = None
    port: Port | None = None
    env: dict[Variable, Text] = {}
    args: list[Text] = []
    start_timeout: Seconds = 600

    @model_validator(mode="after")
    def _refuse_overrides(self) -> Self:
        for name, fix in RESERVED_VARIABLES.items():
            if name in self.env:
                raise Invalid("gpufleet sets this variable", fix, key=f"env.{name}")
        for given in (word.partition("=")[0] for word in self.args if word.startswith("--") and word != "--"):
            for flag, key in self.reserved_flags.items():
                if flag.startswith(given):  # argparse accepts any unambiguous beginning
                    raise Invalid(f"gpufleet decides {flag}", f"Use {key}." if key else "Remove it.", key="args")
        return self

    def verify(self, declared: DeclaredService) -> None:
        """Raise Invalid for settings that do not suit the host."""

    def upstreams(self, declared: DeclaredService, directory: ServicesByKind) -> list[DeclaredService]:
        """The services that it calls."""
        return []

    def depends_on(self, upstreams: list[Peer]) -> list[Peer]:
        """Those of its callees that it cannot serve without."""
        return []

    @property
    def has_proxy(self) -> bool:
        return any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in self.env)

    def addressed(self, upstreams: list[Peer]) -> list[Peer]:
        """Those of its callees whose addresses are in its settings. Beside a proxy, no_proxy names them all."""
        return upstreams if self.has_proxy else self.depends_on(upstreams)

    def fixed_ports(self) -> dict[str, int]:
        """The ports that it must have, by key."""
        return {"port": self.port or self.default_port} if self.port or not self.several else {}

    def wanted_ports(self) -> dict[str, int]:
        """All its ports. For one that is not fixed, it gets the first free port from here upwards."""
        return {"port": self.port or self.default_port}

    def port_offsets(self, key: str) -> Sequence[int]:
        """For a port from which it counts further ones."""
        return (0,)

    def all_ports(self, ports: Mapping[str, int]) -> list[tuple[str, int]]:
        return [(key, first + offset) for key, first in ports.items() for offset in self.port_offsets(key)]

    def listen_address(self) -> str | None:
        """Where clients from outside the fleet reach it."""
        return None

    def gpu_request(self) -> GpuRequest:
        return GpuRequest()

    def gpu_incompatibility(self, gpu: Gpu) -> str | None:
        """Why it cannot run on a GPU that the stack is compiled for."""
        return None

    def placement_errors(self, planned: PlannedService) -> Iterator[PlanProblem]:
        """Why it cannot run with the GPUs and the models that it was given. Each names a registered check."""
        for gpu in planned.gpus:
            if reason := self.gpu_incompatibility(gpu):
                yield PlanProblem("gpu.arch", f"{self.name} cannot run on {gpu.label}: {reason}", "Give it other GPUs.")
                return

    def obstacles(self, planned: PlannedService, gpus: list[Gpu], lock: Lockfile) -> Iterator[Obstacle]:
        """Why that stack would not load its model on those GPUs, or on the CPU if there are none."""
        return iter(())

    def memory_need(self, planned: PlannedService, gpus: list[Gpu]) -> Need:
        return Need.of_unknown_size(len(gpus), "gpufleet has no estimate for its kind")

    def memory_settings(self, planned: PlannedService) -> object:
        """All that `memory_need` rests on in the inventory, as JSON."""
        return None

    def model_refs(self) -> list[ModelRef]:
        return []

    def archives(self, workspace: Path) -> list[Archive]:
        return []

    def secrets(self) -> dict[str, Secret]:
        return {}

    def auth_warning(self, listener: Listener, status: int) -> str | None:
        """A warning, if it is open to the network with no authentication. `status` is what a call with no key got."""
        return None

    def process(self, planned: PlannedService) -> Process:
        raise NotImplementedError

    def preflight_trials(self, planned: PlannedService) -> list[Trial]:
        """What only the installed stack can tell of its settings. Tried before any service is stopped."""
        return []

    def readiness_probes(self, planned: PlannedService) -> list[Trial]:
        """What must succeed before its switch counts. Each runs on the host that it names."""
        raise NotImplementedError

    def unjudged(self, planned: PlannedService) -> Iterator[PlanProblem]:
        """Where a deploy takes it for good without a right answer."""
        return iter(())

    def drain_action(self, planned: PlannedService) -> Trial | None:
        """How it is made to finish its requests, and to get no more, before a deploy stops it."""
        return None

    def deregister_actions(self, planned: PlannedService) -> list[Trial]:
        """How it is taken out of traffic before its drain, as at a gateway. Each runs on the host that it names."""
        return []

    def register_actions(self, planned: PlannedService) -> list[Trial]:
        """How it is put back. They are made after every change, also a failed one, so they must be idempotent."""
        return []

    def pools(self, planned: PlannedService) -> list[str]:
        """Services of one pool share their requests, so a deploy keeps one of them up."""
        return []

    def unauthenticated_ports(self, planned: PlannedService) -> list[int]:
        """Its ports that have no authentication."""
        return []

    def trials(self, planned: PlannedService) -> dict[str, Trial]:
        """What its checks rest on, by label. These only look, so every validation makes them."""
        raise NotImplementedError

    def model_trials(self, planned: PlannedService, asked: Collection[str]) -> dict[str, Trial]:
        """The trials that put a model to work. `asked` has the checks that are selected and not ignored."""
        return {}

    def later_trials(self, planned: PlannedService, asked: Collection[str], tried: Tried) -> dict[str, Trial]:
        """The model trials that are harmless only where others have gone well."""
        return {}

    def call_from(self, client: PlannedService, planned: PlannedService) -> tuple[PlannedService, str]:
        """Whose trial, under which label, tells whether that caller reaches it."""
        return planned, f"from {client.host}"

    def key_trial(self, planned: PlannedService, kind: str) -> Trial | None:
        """How to read a key that the service makes for itself."""
        return None

    def example(self, planned: PlannedService, key_command: str) -> tuple[str, list[str]] | None:
        """What a client can ask of it, and curl's arguments for that, quoted for a shell."""
        return None


class GpuService(Service):
    several = True

    gpus: Gpus | None = None
    gpu_count: Count | None = None
    share_gpus: bool = False

    @model_validator(mode="after")
    def _ids_or_count(self) -> Self:
        if self.gpus and self.gpu_count:
            raise Invalid("it is given beside gpus", "Keep one of the two.", key="gpu_count")
        return self

    def gpu_request(self) -> GpuRequest:
        given_as = "gpus" if self.gpus else "gpu_count" if self.gpu_count else None
        return GpuRequest(self.gpus, len(self.gpus) if self.gpus else self.gpu_count or 1, self.share_gpus, given_as)


def waiver(service: str, check: str) -> PlanProblem:
    message = f"a deploy does not judge the answers of {service}, since ignore_checks has {check}"
    return PlanProblem(
        check, message, "Take it out of ignore_checks, so that a release with wrong answers is rolled back."
    )


def gpu_variables(gpus: list[Gpu], by_index: bool = False) -> dict[str, str]:
    names = [str(gpu.index) if by_index else gpu.uuid for gpu in gpus]
    # CUDA numbers GPUs fastest first unless told otherwise; nvidia-smi numbers them by bus.
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(names)}


@cache
def launcher(name: str) -> str:
    return (Path(__file__).parent / "launchers" / name).read_text(encoding="utf-8")
