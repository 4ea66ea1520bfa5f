"""A host's release, and its services as their manager sees them."""

from typing import Literal, cast

from pydantic import AliasChoices, Field

from gpufleet.agent.protocol import releases
from gpufleet.snapshot.reading import Reading, Stored


class SeenService(Reading):
    manager: str
    state: Literal["running", "restarting", "stopped"]
    pid: int | None
    uid: int | None = None
    uptime: float | None
    exits: list[str]
    """Why it ended each time in the last ten minutes, since someone last started it."""
    enabled: bool
    overrides: list[str]
    env: dict[str, str] | None
    definition: str | None
    digest: str | None
    started: float = 0
    """When gpufleet last started it."""
    loaded: str | None = None
    outdated: bool = False
    pools: list[str] = []
    """As it was deployed."""
    drain_timeout: float | None = None
    files: dict[str, str | None]
    compared_secrets: list[str] = []
    stale_secrets: list[str]

    def to_json(self) -> releases.SeenService:
        return cast(releases.SeenService, self.model_dump())


class MemoryLimit(Stored):
    basis: str
    """A digest of the model, the GPUs and the settings that it was worked out for."""
    mib: int | None


class ReleasedService(Stored):
    name: str
    stack: str | None = None
    gpus: list[str]
    gpu_indexes: list[int] = []
    """Those that they had then."""
    memory_limit: MemoryLimit | None = None
    allotted_ports: dict[str, tuple[int, int]]
    """For each port that gpufleet chose, the one that was wanted and the one that was given."""


class Release(Stored):
    id: str
    stack: str | None
    stacks: list[str] = []
    tools: str | None = None
    addresses: dict[str, str]
    gpus: list[str] = Field([], validation_alias=AliasChoices("cards", "gpus"))
    """The UUIDs of all that the host had, but for display GPUs that no service used."""
    services: list[ReleasedService]
