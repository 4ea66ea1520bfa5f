"""What one round has found, as the process that validates hands it to the one that remembers and alerts."""

from typing import Literal

from pydantic import BaseModel

from gpufleet.validation.findings import Status

Step = Literal["take out", "put back", "repair"]
# The host, the check, the service, and the GPUs.
Key = tuple[str, str, str, str]


class Result(BaseModel):
    host: str
    check: str
    service: str = ""
    gpus: str = ""
    """Those that it is about, so that a second faulty GPU is news, and another count of errors is not."""
    status: Status
    message: str
    fix: str = ""
    since: float = 0

    @property
    def key(self) -> Key:
        return self.host, self.check, self.service, self.gpus


class Process(BaseModel):
    pid: int | None
    started: float
    """When gpufleet last started it. A new pid without a new time is a restart that nobody asked for."""


class HostState(BaseModel):
    boot: str
    services: dict[str, Process]


class Memory(BaseModel):
    """What one round leaves for the next."""

    hosts: dict[str, HostState] = {}
    out: dict[str, list[str]] = {}
    """The withdrawn services by host, also of the hosts that have fallen silent since."""
    attempts: dict[str, dict[Step, list[float]]] = {}
    has_webhook: bool = False


class Round(BaseModel):
    ok: bool
    tally: str
    known: list[str]
    """All hosts of the inventory."""
    watched: list[str]
    results: list[Result]
    unjudged: list[tuple[str, str, str]] = []
    """The host, the check and the service of what cannot be judged for now."""
    measurements: list[tuple[str, str, str, str, dict[str, str], float]] = []
    """The host, the check, the name, the unit, the labels and the value."""
    hosts: dict[str, HostState] = {}
    out: dict[str, list[str]] = {}
    notes: dict[str, list[str]] = {}
    """By host: what healing is about to do, or why it does not."""
    steps: list[tuple[str, Step]] = []
    metrics: str = ""
    page: str = ""


class Healed(BaseModel):
    done: list[tuple[str, Step]] = []
    put_off: list[tuple[str, Step]] = []
    """Another command took the host first, or a second look did not confirm the need."""
    withdrawn: list[tuple[str, str]] = []
    """The host and the name of each service that is out, or may be."""
    failures: dict[str, tuple[str, str]] = {}
    """The message and the fix, by host."""
