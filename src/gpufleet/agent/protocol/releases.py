"""A release, and how its services are tried. Hosts store both, so a key that came later is not required."""

from typing import Any, Literal, NotRequired, TypedDict

ServiceState = Literal["running", "restarting", "stopped"]
# By service, then by the secret's name.
Secrets = dict[str, dict[str, str]]


class TrialCall(TypedDict):
    action: str
    arguments: dict[str, Any]
    timeout: int


class MemoryLimit(TypedDict):
    basis: str
    mib: int | None


class Reload(TypedDict):
    files: list[str]
    """Those of the service's files that do not count in its digest."""
    command: list[str]
    secrets: NotRequired[list[str]]
    update: NotRequired[list[str]]


class Endpoint(TypedDict):
    """How gateways call a replica."""

    models: list[str]
    bind: str
    port: int
    health_page: str
    secret: str
    """The name of the one with its key."""


class ServiceEntry(TypedDict):
    name: str
    kind: str
    manager: str
    digest: str
    definition: str
    files: dict[str, str]
    env: dict[str, str]
    gpus: list[str]
    gpu_indexes: NotRequired[list[int]]
    memory_limit: MemoryLimit | None
    allotted_ports: dict[str, list[int]]
    stack: NotRequired[str]
    """Without it, the host's."""
    reload: NotRequired[Reload]
    made_secrets: NotRequired[list[str]]
    endpoint: NotRequired[Endpoint]


class Release(TypedDict):
    id: str
    stack: str | None
    """The host's own, at current/stack."""
    stacks: NotRequired[list[str]]
    """All that it needs, where that is not just the host's."""
    tools: NotRequired[str]
    """The one of them at current/tools."""
    cards: NotRequired[list[str]]
    """The UUIDs of the host's GPUs."""
    programs: NotRequired[dict[str, str]]
    addresses: dict[str, str]
    services: list[ServiceEntry]


class ServiceHealth(TypedDict):
    ready: dict[str, TrialCall]
    start_timeout: int
    retry_line: str | None
    drain: NotRequired[TrialCall | None]
    pools: NotRequired[list[str]]
    secrets: NotRequired[list[str]]
    commits: NotRequired[dict[str, str]]
    open_ports: NotRequired[list[int]]
    """Those with no authentication."""


# By service.
Health = dict[str, ServiceHealth]


class HealthRecord(TypedDict):
    services: Health


class FailureRecord(TypedDict):
    logs: dict[str, str]


class History(TypedDict):
    good: str | None
    """The last release that came up."""
    previous: str | None
    deploy: str | None
    """When the run that changed them began."""


class Change(TypedDict):
    id: str
    time: float
    who: str
    command: str
    what: str
    details: list[str]
    result: Literal["ok", "failed", "unfinished"]
    error: str | None


class Withdrawal(TypedDict):
    reason: str
    gpus: list[str]
    """The UUIDs of its faulty ones or, if the fault is on another host of its replica, of all."""
    time: float


class Withdrawals(TypedDict):
    services: dict[str, Withdrawal]


class Started(TypedDict):
    digest: str | None
    time: float
    outdated: NotRequired[bool]
    loaded: NotRequired[str]
    """The digest of its reloadable files, as it last read them."""


class Replica(TypedDict):
    endpoint: Endpoint
    """As it runs, which in the middle of a switch is not as the current release has it."""
    serving: bool


class Rotation(TypedDict):
    epoch: str
    """Random. Serials are compared only within one, since a host may be installed anew."""
    serial: int
    replicas: dict[str, Replica]


class Route(TypedDict):
    name: str
    models: list[str]
    address: str
    port: int
    health_page: str
    key: str | None
    serving: bool


class HostRoutes(TypedDict):
    epoch: str
    serial: int
    replicas: list[Route]


class RoutingTable(TypedDict):
    complete: bool
    """All hosts have been asked, so a model that it lacks is unknown."""
    hosts: dict[str, HostRoutes]


class ManagedService(TypedDict):
    """What systemd or supervisord tells."""

    state: ServiceState
    pid: int | None
    exits: list[str]
    enabled: bool
    overrides: NotRequired[list[str]]
    configured_env: NotRequired[dict[str, str]]


class SeenService(TypedDict):
    manager: str
    state: ServiceState
    pid: int | None
    uid: int | None
    uptime: float | None
    exits: list[str]
    enabled: bool
    overrides: list[str]
    env: dict[str, str] | None
    definition: str | None
    digest: str | None
    started: float
    loaded: str | None
    outdated: bool
    pools: list[str]
    drain_timeout: float | None
    files: dict[str, str | None]
    compared_secrets: list[str]
    stale_secrets: list[str]
