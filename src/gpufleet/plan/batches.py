"""The order in which hosts are switched: a canary, then batches, until too many have failed."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from gpufleet.plan.model import Plan
from gpufleet.plan.spans import with_partners


def waited_for(plan: Plan, name: str) -> set[str]:
    """The other hosts without which its services do not come up."""
    return {peer.host for one in plan[name].services for peer in one.spec.depends_on(one.upstreams)} - {name}


def comes_after(plan: Plan, name: str) -> set[str]:
    """The hosts that take over from it, or from a host that moves with it."""
    together = with_partners(plan, [name])
    return {other for one in together for other in plan[one].successors}.difference(together)


def hosts_in(share: str, total: int) -> int:
    """A number of hosts that is given as a count, or as a share of `total`."""
    return int(share[:-1]) * total // 100 if share.endswith("%") else int(share)


def _strictest(shares: Iterable[str], total: int) -> int:
    return min(hosts_in(share, total) for share in shares)


def _serving_hosts(plan: Plan, switched: Collection[str] = ()) -> dict[str, set[str]]:
    """The hosts that serve each pool."""
    found = defaultdict(set)
    for name, host in plan.items():
        for service in host.services:
            seen = host.snapshot.services.get(service.name) if host.snapshot else None
            if service.listener or (seen and seen.pid) or (name in switched and service.name not in host.withheld):
                for pool in service.spec.pools(service):
                    found[pool].add(name)
    return found


def _leading(plan: Plan, names: list[str]) -> list[list[str]]:
    """Those that the others wait for, one at a time. Any that wait for each other go together."""
    needed = {peer for name in names for peer in waited_for(plan, name)}
    left, batches = [name for name in names if name in needed], []
    while left:
        batches.append([name for name in left if not waited_for(plan, name) & set(left)][:1] or left)
        left = [name for name in left if name not in batches[-1]]
    return batches


def _next_batch(plan: Plan, names: list[str], size: int, pools: dict[str, set[str]]) -> list[str]:
    """Up to `size` of them, but never all the hosts that share the requests of one model."""
    shared = [hosts for hosts in pools.values() if len(hosts) > 1]
    batch: list[str] = []
    for name in names:
        if len(batch) >= max(1, size):
            break
        taken = dict.fromkeys([*batch, *with_partners(plan, [name])])
        if not any(hosts <= taken.keys() for hosts in shared):
            batch = list(taken)
    return batch or names[:1]


class Schedule:
    """`one_change` is false where each host has a change of its own, so that one's failure says nothing of the next."""

    def __init__(self, plan: Plan, names: list[str], one_change: bool = True) -> None:
        self.plan, self.one_change = plan, one_change
        settings = [plan[name].host.settings for name in names]
        self.size = _strictest([one.rollout_batch for one in settings] or ["1"], len(names))
        self.budget = _strictest([one.rollout_failures for one in settings] or ["0"], len(names))
        self.needed = {peer for name in names for peer in waited_for(plan, name)}
        self.done: list[str] = []
        self.failed: list[str] = []
        self.halted: str | None = None

    @property
    def _lacks_canary(self) -> bool:
        return self.one_change and self.needed.issuperset(self.done)

    def batches(self, names: list[str]) -> Iterator[tuple[str, list[str]]]:
        """Each with its role. Record one before taking the next."""
        first, after = _leading(self.plan, names), {name: comes_after(self.plan, name) for name in names}
        while names and not self.halted:
            left = set(names)
            ready = [name for name in names if not after[name] & left] or names
            if first:
                role, batch = "first, since others need it", first.pop(0)
            elif self._lacks_canary:
                role, batch = "as the canary", ready[:1]
            else:
                pools = _serving_hosts(self.plan, self.done)
                role, batch = f"{len(names)} to go", _next_batch(self.plan, ready, self.size, pools)
            if batch := [name for name in with_partners(self.plan, batch) if name in left]:
                yield role, batch
            names = [name for name in names if name not in batch]

    def covered(self, batch: list[str]) -> list[str]:
        """The pools that other hosts keep serving meanwhile."""
        away = {*batch, *self.failed}
        return [pool for pool, hosts in _serving_hosts(self.plan, self.done).items() if hosts - away]

    def record(self, batch: list[str], failed: Collection[str]) -> None:
        self.failed += failed
        if self.needed.intersection(failed):
            self.halted = f"{', '.join(failed)} failed, which others need"
        elif failed and self._lacks_canary:
            self.halted = f"the canary, {' and '.join(batch)}, failed"
        elif self.one_change and len(self.failed) > self.budget:
            self.halted = f"{len(self.failed)} failed, and rollout_failures allows {self.budget}"
        self.done += [name for name in batch if name not in failed]
