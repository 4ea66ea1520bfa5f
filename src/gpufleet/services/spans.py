"""One replica over several hosts: a head, which takes the requests, and its followers."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import BaseModel, BeforeValidator, ValidationError

from gpufleet.agent.actions import drain_engine
from gpufleet.errors import PlanProblem
from gpufleet.services.base import (
    GpuRequest,
    GpuService,
    PlannedService,
    Process,
    Results,
    Service,
    Trial,
    answers_trial,
    is_kind,
    launcher,
    trial,
)
from gpufleet.services.memory import Need
from gpufleet.services.obstacles import Obstacle
from gpufleet.services.openai import OpenAIEngine
from gpufleet.settings import ModelRef, SecretSource, whole_number
from gpufleet.snapshot.hardware import Gpu
from gpufleet.snapshot.host import Snapshot
from gpufleet.stacks.lock import Lockfile

LAUNCHER, SETTINGS = "span_member.py", "span.json"
STATE_PAGE = "/gpufleet/state"
# The head's further ports: where its followers watch it, and where the engine's ranks meet.
SPAN_PORTS = {"member_port": 29600, "master_port": 29700}


class Spanning(OpenAIEngine):
    """Its `process` is asked for each of `planned.members`, and gives each its rank."""

    follower: ClassVar[type["Follower"]]
    other_ports_bind = "0.0.0.0"

    span_hosts: Annotated[int, BeforeValidator(whole_number(1, 64))] = 1

    @property
    def span(self) -> int:
        return self.span_hosts

    def as_follower(self) -> Service:
        own = {key: getattr(self, key) for key in GpuService.model_fields}
        return self.follower.model_construct(**own, engine=self)

    def wanted_ports(self) -> dict[str, int]:
        return super().wanted_ports() | (SPAN_PORTS if self.span > 1 else {})

    def unauthenticated_ports(self, planned: PlannedService) -> list[int]:
        return [*super().unauthenticated_ports(planned), *(planned.ports[key] for key in SPAN_PORTS if planned.members)]


def _member_url(member: PlannedService) -> str:
    ip = member.link.ip if member.link else "?"
    return f"http://{f'[{ip}]' if ':' in ip else ip}:{member.ports.get('member_port', member.port)}"


class Follower(GpuService):
    """It holds its part of the model, and takes no requests. On its port it tells the head how it is."""

    engine: Spanning

    def process(self, planned: PlannedService) -> Process:
        return self.engine.process(planned)

    def unauthenticated_ports(self, planned: PlannedService) -> list[int]:
        return [planned.port]

    def secrets(self) -> dict[str, SecretSource]:
        """It needs none, but a new key restarts the whole replica."""
        return self.engine.secrets()

    def model_refs(self) -> list[ModelRef]:
        return self.engine.model_refs()

    def gpu_request(self) -> GpuRequest:
        return self.engine.gpu_request()

    def gpu_incompatibility(self, gpu: Gpu) -> str | None:
        return self.engine.gpu_incompatibility(gpu)

    def placement_errors(self, planned: PlannedService) -> Iterator[PlanProblem]:
        return self.engine.placement_errors(planned)

    def obstacles(self, planned: PlannedService, gpus: list[Gpu], lock: Lockfile) -> Iterator[Obstacle]:
        return self.engine.obstacles(planned, gpus, lock)

    def memory_need(self, planned: PlannedService, gpus: list[Gpu]) -> Need:
        return self.engine.memory_need(planned, gpus)

    def memory_settings(self, planned: PlannedService) -> object:
        return self.engine.memory_settings(planned)

    def memory_bound(self, planned: PlannedService, need: Need, room: list[int]) -> int | None:
        return self.engine.memory_bound(planned, need, room)

    def preflight_trials(self, planned: PlannedService) -> list[Trial]:
        return self.engine.preflight_trials(planned)

    def preflight_problems(self, planned: PlannedService, results: Results) -> Iterator[PlanProblem]:
        return self.engine.preflight_problems(planned, results)

    def drain_action(self, planned: PlannedService) -> Trial | None:
        """By the head's load, or it would stop under the head's last requests."""
        return trial(drain_engine.drain, planned.host)(
            url=_member_url(planned.members[0]),
            page=STATE_PAGE,
            statuses=[200],
            gauges=list(self.engine.load_gauges),
            key=None,
            timeout=self.engine.drain_timeout,
        )

    def readiness_probes(self, planned: PlannedService) -> list[Trial]:
        """The head's answer judges them all."""
        return [answers_trial(planned, STATE_PAGE, [200])]

    def trials(self, planned: PlannedService) -> Iterable[Trial]:
        return self.readiness_probes(planned) if planned.listener else []


class _Member(BaseModel):
    host: str


class Span(BaseModel):
    """What a member was deployed with, as its file SETTINGS has it."""

    settings: str
    members: list[_Member]

    @classmethod
    def of(cls, text: str | None) -> "Span | None":
        try:
            return cls.model_validate_json(text or "")
        except ValidationError:
            return None

    @property
    def hosts(self) -> list[str]:
        return [member.host for member in self.members]


def installed_spans(snapshot: Snapshot) -> dict[str, Span]:
    """By service."""
    return {name: span for name, seen in snapshot.services.items() if (span := Span.of(seen.files.get(SETTINGS)))}


def as_member(planned: PlannedService, own: Process, settings: str) -> Process:
    """Put the engine under the launcher that ties the members together. `settings` is a digest of all of theirs."""
    described = {
        "settings": settings,
        "rank": planned.members.index(planned),
        "members": [{"host": one.host, "url": _member_url(one)} for one in planned.members],
    }
    if is_kind(planned, Spanning):
        spec = planned.spec
        described["load"] = {
            "url": f"{planned.url}/metrics",
            "key_file": spec.key_file(planned),
            "gauges": spec.load_gauges,
        }
    command = [
        f"{planned.stack}/bin/python",
        f"{planned.files}/{LAUNCHER}",
        f"{planned.files}/{SETTINGS}",
        *own.command,
    ]
    files = own.files | {LAUNCHER: launcher(LAUNCHER), SETTINGS: json.dumps(described, indent=1) + "\n"}
    return replace(own, command=command, files=files)
