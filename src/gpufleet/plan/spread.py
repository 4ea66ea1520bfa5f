"""The outcome of placing one entry's replicas, and how it is told."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from gpufleet.errors import PlanProblem
from gpufleet.fleet.ranges import host_ranges
from gpufleet.snapshot.records import Placement, Replica

REPLICAS = "service.replicas"
MORE_ROOM = "Make room, add hosts, or lower fleet_replicas."


@dataclass(frozen=True)
class Spread:
    """Where the replicas of an entry with `fleet_replicas` or `span_hosts` run, and why."""

    name: str
    wanted: int
    replicas: list[Replica]
    generation: int
    reasons: dict[str, str]
    """For each host that has the entry."""
    installed: dict[str, list[str]]
    """The replicas that each examined host has now."""
    span: int

    @cached_property
    def would_shrink(self) -> bool:
        """Fewer fit than there are now, as after a change that asks too much."""
        return len(self.replicas) < min(self.wanted, sum(map(len, self.installed.values())) // self.span)

    @cached_property
    def names_on(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {name: [] for name in self.reasons}
        for replica in self.replicas:
            for host in replica.hosts:
                found[host].append(replica.name)
        return found

    def summary(self, host: str) -> str:
        here, wanted = self.names_on[host], f"{self.wanted} replica{'s' * (self.wanted != 1)}"
        spanned = next((one.hosts for one in self.replicas if one.hosts[1:] and host in one.hosts), None)
        if spanned:
            role = "the head" if host == spanned[0] else "a follower"
            return f"{role} of one of {wanted}, which spans {', '.join(spanned)} ({self.reasons[host]})"
        return f"{len(here) or 'none'} of {wanted} ({self.reasons[host]})"

    @cached_property
    def record(self) -> Placement:
        return Placement(generation=self.generation, replicas=self.replicas)

    @cached_property
    def shortage(self) -> PlanProblem | None:
        if len(self.replicas) >= self.wanted:
            return None
        alike = defaultdict(list)
        for host, reason in self.reasons.items():
            alike[len(self.names_on[host]), reason].append(host)
        rows = [("HOSTS", "REPLICAS", "WHY NO MORE")]
        rows += [(host_ranges(hosts), str(count), reason) for (count, reason), hosts in alike.items()]
        width = min(40, max(len(row[0]) for row in rows))
        table = "".join(f"\n  {hosts:{width}}  {count:8}  {reason}" for hosts, count, reason in rows)
        message = f"there is room for {len(self.replicas)} of the {self.wanted} replicas of {self.name}{table}"
        waiver = f' To run as many as fit, add "{REPLICAS}" to ignore_checks.' * (not self.would_shrink)
        return PlanProblem(REPLICAS, message, MORE_ROOM + waiver, placement_error=True)
