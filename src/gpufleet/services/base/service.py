"""What every kind of service provides."""

from __future__ import annotations

import operator
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pydantic import model_validator

from gpufleet.agent.core.layout import SERVICE_VARIABLE
from gpufleet.agent.protocol.releases import Endpoint
from gpufleet.errors import PlanProblem
from gpufleet.services.base.instances import DeclaredService, Peer, PlannedService, ServicesByKind
from gpufleet.services.base.process import Process
from gpufleet.services.base.trials import Results, Trial
from gpufleet.services.memory import Need
from gpufleet.services.obstacles import Obstacle
from gpufleet.settings import (
    Count,
    Gpus,
    Invalid,
    ModelRef,
    Name,
    Port,
    Seconds,
    SecretSource,
    Settings,
    Text,
    Variable,
)
from gpufleet.snapshot.hardware import Gpu
from gpufleet.snapshot.host import Listener
from gpufleet.stacks.lock import Lockfile

LOOPBACK = "127.0.0.1"
RESERVED_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "Use gpus or gpu_count.",
    "CUDA_DEVICE_ORDER": "Use gpus, whose ids are those of nvidia-smi.",
    SERVICE_VARIABLE: "Remove it.",
    "GPUFLEET_GPU_IDS": "Remove it.",
}


@dataclass(frozen=True)
class GpuRequest:
    ids: list[int | str] | None = None
    count: int = 0
    shared: bool = False
    given_as: str | None = None


class Service(Settings):
    """A kind's settings, and what follows from them. It must define `process` and `readiness_probes`."""

    kind: ClassVar[str]
    inventory_key: ClassVar[str | None] = None
    """A host key of its own, beside `serve`. New kinds have none."""
    several: ClassVar[bool] = False
    default_port: ClassVar[int]
    reserved_flags: ClassVar[dict[str, str]] = {}
    """Flags that `args` may not set, each with the key to use."""
    start_needs: ClassVar[tuple[str, ...]] = ()
    """Checks whose failure keeps it from opening its port."""
    other_ports_bind: ClassVar[str] = LOOPBACK
    extra: ClassVar[str | None] = None
    """The optional part of a stack's lock that it needs."""

    name: Name
    stack: Text | None = None
    port: Port | None = None
    env: dict[Variable, Text] = {}
    args: list[Text] = []
    start_timeout: Seconds = 600

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        """Refuse an unfinished kind when it is defined, and not in the middle of a deploy."""
        missing = [*cls.__abstractmethods__, *(name for name in cls.__class_vars__ if not hasattr(cls, name))]
        if "kind" in vars(cls) and missing:
            raise TypeError(f"the kind {cls.__name__} does not define {', '.join(sorted(missing))}")

    @model_validator(mode="after")
    def _refuse_overrides(self) -> Self:
        for name, fix in RESERVED_VARIABLES.items():
            if name in self.env:
                raise Invalid("gpufleet sets this variable", fix, key=f"env.{name}")
        for word in self.args:
            for flag, key in self.reserved_flags.items():
                if self.means_flag(word, flag):
                    raise Invalid(f"gpufleet decides {flag}", f"Use {key}." if key else "Remove it.", key="args")
        return self

    @classmethod
    def means_flag(cls, word: str, flag: str) -> bool:
        """Whether its program takes a word of `args` for that flag. argparse accepts any unambiguous beginning."""
        return word.startswith("--") and word != "--" and flag.startswith(word.partition("=")[0])

    def verify(self, declared: DeclaredService) -> None:
        """Raise Invalid for settings that do not suit the host."""

    @abstractmethod
    def process(self, planned: PlannedService) -> Process:
        """Its command, environment and files. A change in any of them restarts it."""

    def earlier_process(self, planned: PlannedService, files: Collection[str]) -> Process | None:
        """These settings as an earlier gpufleet wrote them, if `files`, those that it runs with, are of that one."""
        return None

    def secrets(self) -> dict[str, SecretSource]:
        return {}

    def made_secrets(self, planned: PlannedService) -> list[str]:
        """The names of random keys that its host makes once, and keeps."""
        return []

    def read_inputs(self, planned: PlannedService) -> None:
        """Raise Invalid for a file that it needs and the control machine lacks."""
        self.readiness_probes(planned)

    # Its ports and its peers

    def fixed_ports(self) -> dict[str, int]:
        """The ports that it must have, by key."""
        return {"port": self.port or self.default_port} if self.port or not self.several else {}

    def wanted_ports(self) -> dict[str, int]:
        """Its ports, by key. For one that is not fixed, it gets the first free port from here upwards."""
        return {"port": self.port or self.default_port}

    def all_ports(self, ports: Mapping[str, int]) -> list[tuple[str, int]]:
        """Those ports, and any that it counts on from them."""
        return list(ports.items())

    def listen_address(self) -> str | None:
        """Where clients from outside the fleet reach it."""
        return None

    @property
    def scheme(self) -> str:
        return "http"

    def endpoint(self, planned: PlannedService) -> Endpoint | None:
        """How gateways call it, if any do."""
        return None

    def unauthenticated_ports(self, planned: PlannedService) -> list[int]:
        return []

    def auth_warning(self, listener: Listener, status: int) -> str | None:
        """A warning, if it is open to the network with no authentication. `status` is what a call with no key got."""
        return None

    def upstreams(self, declared: DeclaredService, directory: ServicesByKind) -> list[DeclaredService]:
        """The services that it calls."""
        return []

    def depends_on(self, upstreams: list[Peer]) -> list[Peer]:
        """Those of its upstreams that it cannot serve without."""
        return []

    @property
    def has_proxy(self) -> bool:
        return any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in self.env)

    def addressed(self, upstreams: list[Peer]) -> list[Peer]:
        """Those of its upstreams whose addresses are in its settings. Beside a proxy, no_proxy names them all."""
        return upstreams if self.has_proxy else self.depends_on(upstreams)

    # Its models and its GPUs

    def model_refs(self) -> list[ModelRef]:
        return []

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

    def remarks(self, planned: PlannedService) -> Iterator[PlanProblem]:
        """What `plan` and a deploy tell of it, that stops nothing."""
        return iter(())

    def memory_need(self, planned: PlannedService, gpus: list[Gpu]) -> Need:
        return Need.of_unknown_size(len(gpus), "gpufleet has no estimate for its kind")

    def ram_need(self, planned: PlannedService) -> int:
        """The bytes of the host's own memory that its models take for as long as it runs. 0 where that is not known."""
        return 0

    def memory_settings(self, planned: PlannedService) -> object:
        """All that `memory_need` rests on in the inventory, as JSON."""
        return None

    def memory_bound(self, planned: PlannedService, need: Need, room: list[int]) -> int | None:
        """The MiB of each GPU for `planned.memory_limit`, which it keeps while it runs. By default, for its weights."""
        fits = need.has_weights and not need.unknown and all(map(operator.le, need.mib, room))
        return min(room) - need.beside_weights if fits else None

    # Its rollout. Each trial runs on the host that it names.

    def preflight_trials(self, planned: PlannedService) -> list[Trial]:
        """What only the installed stack can tell of its settings. Tried before any service is stopped."""
        return []

    def preflight_problems(self, planned: PlannedService, results: Results) -> Iterator[PlanProblem]:
        """What the results of those trials show. One that raised has stopped the deploy already."""
        return iter(())

    def pools(self, planned: PlannedService) -> list[str]:
        """Services of one pool share their requests, so a deploy keeps one of them up."""
        return []

    def deregister_actions(self, planned: PlannedService) -> list[Trial]:
        """How it is taken out of traffic before its drain, as at a gateway."""
        return []

    def drain_action(self, planned: PlannedService) -> Trial | None:
        """How it is made to finish its requests, and to get no more, before a deploy stops it."""
        return None

    @abstractmethod
    def readiness_probes(self, planned: PlannedService) -> list[Trial]:
        """What must succeed before its switch counts."""

    def register_actions(self, planned: PlannedService) -> list[Trial]:
        """How it is put back. They are made after every change, also a failed one, so they must be idempotent."""
        return []

    def unjudged(self, planned: PlannedService) -> Iterator[PlanProblem]:
        """Where a deploy takes it for good without a right answer."""
        return iter(())

    def example(self, planned: PlannedService, key_command: str) -> tuple[str, list[str]] | None:
        """What a client can ask of it, and curl's arguments for that, quoted for a shell."""
        return None

    # Its validation

    def trials(self, planned: PlannedService) -> Iterable[Trial]:
        """What its checks rest on. These only look, so every validation makes them."""
        return ()

    def model_trials(self, planned: PlannedService, asked: Collection[str]) -> Iterable[Trial]:
        """The trials that put a model to work. `asked` has the checks that are selected and not ignored."""
        return ()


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
    fix = "Take it out of ignore_checks, so that a release with wrong answers is rolled back."
    return PlanProblem(check, message, fix)
