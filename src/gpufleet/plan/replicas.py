"""Choosing the hosts for `fleet_replicas` and `span_hosts`.

A replica stays where it is. New ones go to the hosts with the fewest, where they fit.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import count

from gpufleet.agent.core.layout import entry_of, replica_name
from gpufleet.fleet.fleet import Fleet
from gpufleet.fleet.replica_sets import ReplicaSet
from gpufleet.plan.room import Room, known_sizes
from gpufleet.plan.spread import Spread
from gpufleet.snapshot.host import Snapshot
from gpufleet.snapshot.records import Placement, Replica

# Without these a host does not tell what it runs, and counts as silent.
TELLING_PARTS = {"services", "release", "placements"}


def _is_barred(snapshot: Snapshot) -> bool:
    """An onboarding that is under way holds the lease, and must see the replicas that the host will get."""
    return snapshot.quarantined and not snapshot.lease.ours


class _Hosts:
    """The hosts that told what they run, and what each has been given so far."""

    def __init__(self, fleet: Fleet, snapshots: Mapping[str, Snapshot]) -> None:
        self.fleet, self.examined, self._sizes = fleet, snapshots.keys(), known_sizes(fleet, snapshots)
        self.snapshots = {
            name: one
            for name, one in snapshots.items()
            if fleet.hosts[name].deployed and not one.state.refusal and not TELLING_PARTS & one.errors.keys()
        }
        self.given: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))

    def room(self, name: str, entry: str, *more: str) -> Room:
        replicas = self.given[name] | {entry: [*self.given[name][entry], *more]}
        return Room(self.fleet, name, self.snapshots[name], replicas, self._sizes)

    def load(self, name: str) -> int:
        return sum(map(len, self.given[name].values()))


class _Placing:
    """One entry's replicas."""

    def __init__(self, entry: ReplicaSet, hosts: _Hosts) -> None:
        self.entry, self.name, self.span, self.hosts = entry, entry.name, entry.spec.span, hosts
        self.order = {name: index for index, name in enumerate(entry.entries)}
        self.serving = [name for name in entry.entries if hosts.fleet.hosts[name].deployed]
        self.snapshots = {name: hosts.snapshots[name] for name in self.serving if name in hosts.snapshots}
        self.installed = {
            name: sorted(
                (one for one in snapshot.services if self.name in (one, entry_of(one))), key=lambda one: (len(one), one)
            )
            for name, snapshot in self.snapshots.items()
        }
        records = (one.placements[self.name] for one in self.snapshots.values() if self.name in one.placements)
        self.record = max(records, key=lambda one: one.generation, default=Placement(generation=0, replicas=[]))
        self.recorded = {(one.name, *one.hosts) for one in self.record.replicas}
        self.replicas: list[Replica] = []
        self.refusals: dict[str, str] = {}

    @property
    def wanted(self) -> int:
        """Without `fleet_replicas`, as many as there are hosts for."""
        if self.entry.spec.fleet_replicas:
            return self.entry.spec.fleet_replicas
        held = {name for replica in self.replicas for name in replica.hosts}
        able = {name for name, one in self.snapshots.items() if not _is_barred(one)}
        return len(able | held) // self.span

    def _given(self, name: str) -> list[str]:
        return self.hosts.given[name][self.name]

    def _take(self, replica: Replica) -> None:
        self.replicas.append(replica)
        for name in replica.hosts:
            self._given(name).append(replica.name)

    def _runs(self, name: str, replica: str) -> bool:
        """A silent host is taken to run what it was given."""
        if name not in self.snapshots:
            return True
        seen = self.snapshots[name].services.get(replica)
        return bool(seen and seen.state != "stopped")

    def _claims(self) -> list[Replica]:
        """The replicas that there are, or that an unfinished deploy meant to make. Those to keep longest come first."""
        found = {(one, name) for name, names in self.installed.items() for one in names if self.span == 1}
        serving = set(self.serving)
        if found and not self.record.generation:  # the entry has just got the key, and ran on each of its hosts
            found |= {(self.name, name) for name in serving - self.snapshots.keys()}
        claims = [one for one in self.recorded | found if len(one) == 1 + self.span and serving.issuperset(one[1:])]

        def rank(claim: tuple[str, ...]) -> tuple[int, ...]:
            replica, head = claim[:2]
            own = self.installed.get(head, [])
            return (
                not all(self._runs(name, replica) for name in claim[1:]),
                claim not in self.recorded,
                not all(name in self.snapshots for name in claim[1:]),
                own.index(replica) if replica in own else len(own),
                self.order[head],
            )

        return [Replica(name=one[0], hosts=list(one[1:])) for one in sorted(sorted(claims), key=rank)]

    def _second_refusal(self, name: str) -> str | None:
        key = self.entry.entries[name].one_a_host
        return f"with {key}, a host has only one" if key and self._given(name) else None

    def _room_for_new(self, name: str, replica: str) -> Room | None:
        snapshot, room = self.snapshots[name], None
        refusal = self._second_refusal(name)
        if _is_barred(snapshot):
            refusal = "it has not passed its onboarding"
        if not refusal:
            room = self.hosts.room(name, self.name, replica)
            refusal = room.refusal(replica)
        if refusal:
            self.refusals[name] = refusal
        return None if refusal else room

    def _may_stay(self, name: str, replica: str) -> bool:
        """A fault of its host moves no replica: that is for the operator to decide, by maintenance."""
        if self._second_refusal(name):
            return False
        if name not in self.snapshots:
            return True
        if replica not in self.installed[name] or (self.snapshots[name].quarantined and not self._runs(name, replica)):
            return self._room_for_new(name, replica) is not None
        room = self.hosts.room(name, self.name, replica)
        return not room.has_outgrown(replica) or bool(self.hosts.room(name, self.name).plan.problems)

    def keep(self, as_running: bool) -> None:
        for claim in self._claims():
            runs = as_running and all(name in self.snapshots and self._runs(name, claim.name) for name in claim.hosts)
            is_spare = len(self.replicas) >= (self.entry.spec.fleet_replicas or math.inf)
            if runs or (not is_spare and all(self._may_stay(name, claim.name) for name in claim.hosts)):
                self._take(claim)

    def _free_name(self, name: str) -> str:
        names = (replica_name(self.name, number) for number in count(1))
        return next(one for one in names if one not in self._given(name))

    def _by_preference(self) -> Iterator[str]:
        # They serve on until their successor is up, if that can do without them.
        bereft = {name for one in self.recorded if not set(one[1:]) <= self.snapshots.keys() for name in one[1:]}

        def rank(name: str) -> tuple[int, ...]:
            has_it = self._free_name(name) in self.installed[name]
            return len(self._given(name)), name in bereft, not has_it, self.hosts.load(name), self.order[name]

        return iter(sorted(self.snapshots.keys() - self.refusals.keys(), key=rank))

    def _new_replica(self) -> Replica | None:
        alike: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name in self._by_preference():
            replica = self._free_name(name)
            if room := self._room_for_new(name, replica):
                members = alike[room.likeness(replica)]
                members.append(name)
                if len(members) == self.span:
                    return Replica(name=replica, hosts=sorted(members, key=self.order.__getitem__))
        for (stack, *gpus), members in alike.items():
            like = f"{stack} and {len(gpus)} x {gpus[0]}" if gpus else stack
            self.refusals |= dict.fromkeys(
                members, f"a replica spans {self.span} hosts, and too few are left with {like}"
            )
        return None

    def fill(self) -> None:
        while len(self.replicas) < self.wanted and (replica := self._new_replica()):
            self._take(replica)

    def _reason(self, name: str) -> str:
        given, installed = self._given(name), self.installed.get(name, [])
        if not self.hosts.fleet.hosts[name].deployed:
            return "it is in maintenance"
        if name not in self.snapshots:
            why = "its records cannot be used" if name in self.hosts.examined else "it does not answer"
            return f"{why}, and it keeps what it was given" if given else why
        if name in self.refusals and (not given or len(self.replicas) < self.wanted):
            return self.refusals[name]
        if not given:
            return "there are enough on other hosts"
        return (
            "it keeps what it runs" if set(given) <= set(installed) else "it had room, and no host with room had fewer"
        )

    def spread(self) -> Spread:
        replicas = sorted(self.replicas, key=lambda one: (self.order[one.hosts[0]], len(one.name), one.name))
        generation = self.record.generation + ({(one.name, *one.hosts) for one in replicas} != self.recorded)
        reasons = {name: self._reason(name) for name in self.order}
        return Spread(self.name, self.wanted, replicas, generation, reasons, self.installed, self.span)


def spread_replicas(fleet: Fleet, snapshots: Mapping[str, Snapshot], as_running: bool = False) -> dict[str, Spread]:
    """By the entry's name. It is the same for all who examine the hosts of `Fleet.with_candidates`.

    `as_running` is for commands that deploy nothing: the replicas that run count, even if a deploy would remove them.
    """
    if not fleet.replica_sets:
        return {}

    def demand(entry: ReplicaSet) -> tuple[bool, int, str]:
        request = entry.spec.gpu_request()  # the largest are the hardest to place
        return request.shared, -request.count * entry.spec.span, entry.name

    hosts = _Hosts(fleet, snapshots)
    placings = [_Placing(entry, hosts) for entry in sorted(fleet.replica_sets.values(), key=demand)]
    for placing in placings:
        placing.keep(as_running)
    for placing in placings:
        placing.fill()
    return {placing.name: placing.spread() for placing in placings}
