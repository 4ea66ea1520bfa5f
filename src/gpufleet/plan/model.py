"""The plan of one host."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from packaging.version import Version

from gpufleet.agent.actions import wheels
from gpufleet.agent.core.disk import digest_of
from gpufleet.agent.core.layout import entry_of, stack_environment
from gpufleet.agent.protocol.releases import Release, ServiceEntry
from gpufleet.agent.protocol.stacks import StackRequest
from gpufleet.errors import PlanProblem
from gpufleet.fleet.host import FleetHost
from gpufleet.plan.gpus import deciding_gpus, own_gpus
from gpufleet.plan.installed import current_stacks, released_stack
from gpufleet.plan.spread import Spread
from gpufleet.services.base import PlannedService
from gpufleet.settings import ModelRef
from gpufleet.snapshot.hardware import Gpu
from gpufleet.snapshot.host import Snapshot
from gpufleet.snapshot.records import Firewall, Placement
from gpufleet.snapshot.stacks import Build, InstalledStack, Runtime
from gpufleet.stacks import cuda
from gpufleet.stacks.lock import Lockfile


@dataclass(frozen=True, eq=False)
class StackPlan:
    lock: Lockfile
    build: Build
    reason: str = ""
    passed_over: dict[str, str] = field(default_factory=dict)
    """Why each other candidate lost."""
    omitted_ops: tuple[str, ...] = ()
    """Those that were asked for, and that there is no nvcc to build."""

    @property
    def wheel(self) -> str:
        return wheels.key("deepspeed", self.lock.digest, self.build.to_json())

    @cached_property
    def id(self) -> str:
        return f"{self.lock.name}-{digest_of([self.lock.digest, self.build.to_json()])}"

    @property
    def on_gpus(self) -> bool:
        return self.build.accelerator == "cuda"

    def environment(self, folder: Path, home: Path) -> dict[str, str]:
        """Return what its programs run with, without the variables of the parts that it lacks."""
        env, lock = stack_environment(folder, self.build.accelerator, home), self.lock
        if lock.deepspeed_ops:
            return env
        parts = {
            "CUDA_HOME": lock.toolkit,
            "JAVA_HOME": lock.version_of("openjdk"),
            "TORCH_EXTENSIONS_DIR": lock.has_torch,
            "DS_ACCELERATOR": lock.version_of("deepspeed"),
        }
        return {name: value for name, value in env.items() if parts.get(name, True)}

    def to_json(self) -> StackRequest:
        return {
            "id": self.id,
            "lock": self.lock.to_json(),
            "lock_digest": self.lock.digest,
            "build": self.build.to_json(),
        }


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
    """All that its release needs, by id."""
    tools: StackPlan | None = None
    """It is among `stacks` only under supervisord. Elsewhere it is installed when a model is to be downloaded."""
    release: Release | None = None
    """As the agent takes it. None unless the host is deployed to and every service could be described."""
    older_entries: dict[str, ServiceEntry] = field(default_factory=dict)
    """The same settings as an earlier gpufleet wrote them, by service."""
    firewall: Firewall | None = None
    replicas: dict[ModelRef, Replicas] = field(default_factory=dict)
    spreads: dict[str, Spread] = field(default_factory=dict)
    """Those of its entries, by name."""
    shortages: list[PlanProblem] = field(default_factory=list)
    """Of the replicas that it offers to run. They stop a deploy, and leave the rest of its plan valid."""
    successors: set[str] = field(default_factory=set)
    """The hosts whose new replicas must be up before it stops one."""
    partners: "dict[str, HostPlan]" = field(default_factory=dict, repr=False)
    """The other hosts that its replicas span."""
    unwell: dict[str, str] = field(default_factory=dict)
    """The withdrawn services whose GPUs are not known to be well again, each with the reason."""
    withheld: dict[str, str] = field(default_factory=dict)
    """Those that a deploy leaves down. It starts one to which it gives other GPUs."""
    problems: list[PlanProblem] = field(default_factory=list)
    notes: list[PlanProblem] = field(default_factory=list)
    """What does not stop a deploy."""

    @property
    def placements(self) -> dict[str, Placement]:
        """What the host is to record."""
        return {name: spread.record for name, spread in self.spreads.items()}

    def entry_of(self, service: str) -> str | None:
        """The entry of which a service is a replica."""
        return next((name for name in (service, entry_of(service)) if name in self.spreads), None)

    def why_not_planned(self, service: str) -> str:
        return "is a replica too many here" if self.entry_of(service) else "is not in the inventory"

    def stack_of(self, service: PlannedService) -> StackPlan | None:
        """Return the stack that a service runs on, or None on a host that is not deployed to."""
        return self.stacks.get(service.stack.name)

    def services_on(self, stack: StackPlan) -> list[PlannedService]:
        return [service for service in self.services if service.stack.name == stack.id]

    def installed(self, stack: StackPlan) -> InstalledStack | None:
        """Return that stack as the probe found it, or else the one that is in its place now."""
        if self.snapshot is None:
            return None
        if stack is self.stack:
            return self.snapshot.stack
        present = current_stacks(self.snapshot)
        if stack is self.tools:
            return present.get(self.snapshot.release.tools or "") if self.snapshot.release else None
        ids = [stack.id, *(released_stack(self.snapshot, service.name) for service in self.services_on(stack))]
        return next((present[one] for one in ids if one in present), None)

    @property
    def torch_stack(self) -> StackPlan | None:
        """The stack whose torch tries the GPUs: the host's before others. On a host that uses GPUs, it must too."""
        having = [stack for stack in self.stacks.values() if stack.lock.has_torch or stack is self.stack]
        able = [stack for stack in having if stack.on_gpus == self.must_have_gpus]
        return min(able, key=lambda stack: not stack.lock.has_torch, default=None)

    @property
    def installed_torch(self) -> InstalledStack | None:
        """What the host has in the place of `torch_stack`."""
        if not self.stacks:
            return self.snapshot.stack if self.snapshot else None
        return self.installed(stack) if (stack := self.torch_stack) else None

    @property
    def runtime(self) -> Runtime:
        """The environment whose torch tries the GPUs: a stack, or the one that `python` names."""
        return self.installed_torch or (self.snapshot.environment if self.snapshot else None) or Runtime()

    @property
    def cuda_stack(self) -> StackPlan | None:
        """The stack that asks most of the driver."""
        having = [stack for stack in self.stacks.values() if stack.lock.cuda]
        return max(having, key=lambda stack: (stack.on_gpus, Version(stack.lock.least_driver or "0")), default=None)

    @property
    def on_gpus(self) -> bool:
        """It has GPUs, and is meant to use them."""
        wanted = self.must_have_gpus if self.stacks else self.host.settings.device != "cpu"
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
        stack = self.torch_stack
        services = self.services_on(stack) if stack else self.services
        needed = {gpu.index for service in services for gpu in service.gpus}
        if stack is self.stack:
            needed |= {gpu.index for gpu in deciding_gpus(self.host, self.snapshot, [one.spec for one in services])}
        code = torch.code if (torch := self.runtime.torch) else None
        return [
            gpu
            for gpu in self.own_gpus
            if not gpu.error and (gpu.index in needed or not code or cuda.runs(code.binary, gpu.capability))
        ]

    @property
    def must_have_gpus(self) -> bool:
        if self.stacks:
            return any(stack.on_gpus for stack in self.stacks.values())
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
            {name: text for name, text in files.items() if not name.endswith((".py", ".java"))}
            for files in (entry["files"], seen.files)
        )
        files = {name: text or "" for name, text in seen.files.items()}
        return entry | {"digest": seen.digest or "", "files": files} if planned == found else wanted

    def is_undeployed(self, service: PlannedService) -> bool:
        """It is installed with other settings than the inventory now has."""
        wanted, seen = self.as_launched(service), self.snapshot.services.get(service.name) if self.snapshot else None
        if not wanted or not seen:
            return False
        reloaded = wanted["reload"]["files"] if "reload" in wanted else []
        return seen.digest != wanted["digest"] or any(
            seen.files.get(name) != wanted["files"].get(name) for name in reloaded
        )


Plan = dict[str, HostPlan]
