"""The plan of one host."""

from dataclasses import dataclass, field
from typing import Any

from gpufleet.agent.actions import wheels
from gpufleet.agent.core.disk import digest_of
from gpufleet.agent.protocol.releases import Release, ServiceEntry
from gpufleet.errors import PlanProblem
from gpufleet.fleet.host import FleetHost
from gpufleet.plan.gpus import deciding_gpus, own_gpus
from gpufleet.services.base import PlannedService
from gpufleet.settings import ModelRef
from gpufleet.snapshot.hardware import Gpu
from gpufleet.snapshot.host import Snapshot
from gpufleet.snapshot.records import Firewall
from gpufleet.snapshot.stacks import Build
from gpufleet.stacks import cuda
from gpufleet.stacks.lock import Lockfile


@dataclass(frozen=True)
class StackPlan:
    lock: Lockfile
    build: Build
    reason: str
    passed_over: dict[str, str] = field(default_factory=dict)
    """Why each other candidate lost."""
    omitted_ops: tuple[str, ...] = ()
    """Those that were asked for, and that there is no nvcc to build."""

    @property
    def wheel(self) -> str:
        return wheels.key("deepspeed", self.lock.digest, self.build.to_json())

    @property
    def id(self) -> str:
        return f"{self.lock.name}-{digest_of([self.lock.digest, self.build.to_json()])}"

    def to_json(self) -> dict[str, Any]:
        lock = self.lock.model_dump(exclude={"extras"})
        return {"id": self.id, "lock": lock, "lock_digest": self.lock.digest, "build": self.build.to_json()}


@dataclass(frozen=True)
class Replicas:
    """The hosts that have one revision of a hub model."""

    by_commit: dict[str, list[str]]
    """The most common first."""
    unasked: list[str]

    def __str__(self) -> str:
        return "; ".join(f"{commit} on {', '.join(hosts)}" for commit, hosts in self.by_commit.items())


@dataclass(eq=False)
class HostPlan:
    host: FleetHost
    snapshot: Snapshot | None
    address: str | None
    services: list[PlannedService] = field(default_factory=list)
    stack: StackPlan | None = None
    """The host's own."""
    stacks: dict[str, StackPlan] = field(default_factory=dict)
    """All that it needs, by id."""
    release: Release | None = None
    """As the agent takes it. None unless the host is deployed to and every service could be described."""
    older_entries: dict[str, ServiceEntry] = field(default_factory=dict)
    """The same settings as an earlier gpufleet wrote them, by service."""
    firewall: Firewall | None = None
    replicas: dict[ModelRef, Replicas] = field(default_factory=dict)
    problems: list[PlanProblem] = field(default_factory=list)
    notes: list[PlanProblem] = field(default_factory=list)
    """What does not stop a deploy."""

    @property
    def on_gpus(self) -> bool:
        """It has GPUs, and is meant to use them."""
        wanted = self.stack.build.accelerator == "cuda" if self.stack else self.host.settings.device != "cpu"
        return bool(wanted and self.snapshot and self.snapshot.driver.working_gpus)

    @property
    def _given(self) -> set[int]:
        return {gpu.index for service in self.services for gpu in service.gpus}

    @property
    def own_gpus(self) -> list[Gpu]:
        """All but the display GPUs that no service uses."""
        return own_gpus(self.host, self.snapshot, self._given) if self.snapshot else []

    @property
    def compute_gpus(self) -> list[Gpu]:
        """The working ones that its torch must run on, and the others that it can."""
        if not self.snapshot or not self.on_gpus:
            return []
        needed = self._given | {gpu.index for gpu in deciding_gpus(self.host, self.snapshot)}
        code = self.snapshot.runtime.torch.code if self.snapshot.runtime.torch else None
        return [
            gpu
            for gpu in self.own_gpus
            if not gpu.error and (gpu.index in needed or not code or cuda.runs(code.binary, gpu.capability))
        ]

    @property
    def must_have_gpus(self) -> bool:
        if self.stack:
            return self.stack.build.accelerator == "cuda"
        return self.host.settings.device == "cuda" and not self.host.needs_no_gpu

    @property
    def ip(self) -> str | None:
        found = self.snapshot.addresses.get(self.address or "") if self.snapshot else None
        return found.ip if found else self.address

    @property
    def collective_env(self) -> dict[str, str]:
        """Left alone, gloo offers its peers the address of the host's name, which is often loopback."""
        interface = self.snapshot.interfaces.get(self.ip or "") if self.snapshot else None
        return {"GLOO_SOCKET_IFNAME": interface} if interface else {}

    def released(self, service: PlannedService) -> ServiceEntry | None:
        entries = self.release["services"] if self.release else []
        return next((entry for entry in entries if entry["name"] == service.name), None)

    def as_launched(self, service: PlannedService) -> ServiceEntry | None:
        """Its entry, with the launcher that it runs if that alone differs, as after an upgrade of gpufleet."""
        wanted, seen = self.released(service), self.snapshot.services.get(service.name) if self.snapshot else None
        entry = self.older_entries.get(service.name, wanted)
        if not entry or not seen or seen.digest != digest_of([entry["definition"], seen.files]):
            return wanted
        planned, found = (
            {name: text for name, text in files.items() if not name.endswith(".py")}
            for files in (entry["files"], seen.files)
        )
        files = {name: text or "" for name, text in seen.files.items()}
        return entry | {"digest": seen.digest or "", "files": files} if planned == found else wanted

    def is_undeployed(self, service: PlannedService) -> bool:
        """It is installed with other settings than the inventory now has."""
        wanted, seen = self.as_launched(service), self.snapshot.services.get(service.name) if self.snapshot else None
        return bool(wanted and seen and seen.digest != wanted["digest"])


Plan = dict[str, HostPlan]
