"""What gpufleet has noted on a host, beside its releases."""

from typing import Any, Literal, cast

from gpufleet.agent.protocol import readings
from gpufleet.snapshot.reading import Reading, Stored


class History(Stored):
    good: str | None = None
    """The last release that came up."""
    previous: str | None = None
    deploy: str | None = None
    """The start of the run that last changed them, in ISO 8601."""


class Lease(Reading):
    holder: str | None = None
    ours: bool = False
    busy: bool = False
    """A step is running. Without a holder, it is the last of a deploy that has died."""


class Owner(Stored):
    """Who deployed a prefix."""

    entry: str
    workspace: list[str]
    """Its ids."""
    origins: list[str]
    inventories: list[str]

    def to_json(self) -> readings.Owner:
        return cast(readings.Owner, self.model_dump())


class RecordFault(Reading):
    part: str
    path: str = ""
    message: str


class HostState(Reading):
    machine: str = ""
    """The same for all entries that reach this machine."""
    units: dict[str, str] = {}
    """The services of other prefixes, each with its prefix."""
    faults: list[RecordFault] = []
    owner: Owner | None = None
    refusal: tuple[str, str] | None = None
    """Why no command may change the prefix, and the fix."""
    claim: Owner | None = None
    """What the next command that changes the prefix records as its owner."""
    is_unclaimed: bool = False

    def damaged(self, *parts: str) -> list[RecordFault]:
        return [fault for fault in self.faults if fault.part in parts]


class Rate(Stored):
    """A speed that a burn-in measured."""

    name: str
    value: float
    subject: str
    """The UUIDs of its GPUs. Empty for the host's network."""
    like: str
    """Rates of one name are compared where this is the same."""
    software: str


class Acceptance(Stored):
    state: Literal["pending", "refused", "checked", "accepted"]
    reasons: list[dict[str, str]] = []
    basis: str | None = None
    """A digest of all that `findings` rest on."""
    findings: list[dict[str, Any]] = []
    """Those of the deep checks, if they passed."""
    was_serving: bool = False
    """Its services ran before this onboarding, and so stay if it is refused."""
    rates: list[Rate] = []
    """Those of its last acceptance."""
    untested: str | None = None
    """Which of its GPUs that acceptance did not test."""
    load: dict[str, Any] | None = None
    """The burn-in that an unfinished onboarding has passed."""

    def to_json(self) -> readings.Acceptance:
        return cast(readings.Acceptance, self.model_dump())


class Replica(Stored):
    name: str
    hosts: list[str]
    """One, or all that it spans. The first takes the requests."""


class Placement(Stored):
    """Where a deploy put the replicas of an entry. It tells what a silent host runs."""

    generation: int
    """It grows with each change, so the newest is known without trusting clocks."""
    replicas: list[Replica]

    def to_json(self) -> readings.Placement:
        return cast(readings.Placement, self.model_dump())


class Withdrawal(Stored):
    """Why `watch --heal` has stopped a service."""

    reason: str
    gpus: list[str]
    time: float


class Firewall(Stored):
    ports: list[int]
    peers: dict[str, str]
    further: list[str]
    chosen_ports: list[int] | None = None
    """If given, the ports that the kernel picks for the services' user are closed too, but for these."""
    intact: bool = True

    def to_json(self) -> readings.FirewallRules:
        rules: readings.FirewallRules = {"ports": self.ports, "peers": self.peers, "further": self.further}
        return rules if self.chosen_ports is None else rules | {"chosen_ports": self.chosen_ports}

    def joined_with(self, older: "Firewall") -> "Firewall":
        """What suits both the old releases and the new."""
        moved = {f"{name} at {ip}": ip for name, ip in older.peers.items() if self.peers.get(name, ip) != ip}
        ports, further = sorted({*older.ports, *self.ports}), sorted({*older.further, *self.further})
        chosen = sorted({*(self.chosen_ports or ()), *(older.chosen_ports or ())}) or None
        return Firewall(ports=ports, peers=older.peers | moved | self.peers, further=further, chosen_ports=chosen)
