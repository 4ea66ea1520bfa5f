"""The plan of one host."""

from dataclasses import dataclass, field
from typing import Any

from gpufleet.agent.disk import digest_of
from gpufleet.fleet.host import FleetHost
from gpufleet.probe.snapshot import Build, Snapshot
from gpufleet.services.base import Placed
from gpufleet.stacks.lock import Lock


@dataclass(frozen=True)
class Problem:
    """Why a host cannot take what was asked."""

    check: str
    message: str
    fix: str
    silent_peer: str | None = None
    """The host whose silence is the real cause."""


@dataclass(frozen=True)
class StackPlan:
    lock: Lock
    build: Build
    reason: str

    @property
    def id(self) -> str:
        return f"{self.lock.name}-{digest_of([self.lock.digest, self.build.model_dump()])}"

    def to_json(self) -> dict[str, Any]:
        lock = self.lock.model_dump()
        return {"id": self.id, "lock": lock, "lock_digest": self.lock.digest, "build": self.build.model_dump()}


@dataclass(eq=False)
class HostPlan:
    host: FleetHost
    snapshot: Snapshot | None
    address: str | None
    services: list[Placed] = field(default_factory=list)
    stack: StackPlan | None = None
    release: dict[str, Any] | None = None
    """As the agent takes it. None unless the host is deployed to and every service could be described."""
    problems: list[Problem] = field(default_factory=list)

    def released(self, service: Placed) -> dict[str, Any] | None:
        entries = self.release["services"] if self.release else []
        return next((entry for entry in entries if entry["name"] == service.name), None)

    def is_undeployed(self, service: Placed) -> bool:
        """It is installed with other settings than the inventory now has."""
        wanted, seen = self.released(service), self.snapshot.services.get(service.name) if self.snapshot else None
        return bool(wanted and seen and seen.digest != wanted["digest"])


Plan = dict[str, HostPlan]
