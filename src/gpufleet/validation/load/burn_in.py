"""A burn-in from end to end: look, load, look again, judge."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice

from gpufleet.agent.core.common import HostError
from gpufleet.agent.probe import machine
from gpufleet.agent.protocol.load import Machine
from gpufleet.fleet.fleet import Fleet
from gpufleet.plan.build import make_plan
from gpufleet.plan.model import HostPlan, Plan
from gpufleet.plan.occupancy import Occupancy
from gpufleet.snapshot.host import Snapshot
from gpufleet.transport import leases
from gpufleet.transport.remote import Remote, on_each
from gpufleet.transport.snapshots import collect_snapshots
from gpufleet.validation import run
from gpufleet.validation.acceptance import before_stack
from gpufleet.validation.deep import torch_interpreter
from gpufleet.validation.engine import Validation
from gpufleet.validation.findings import Finding
from gpufleet.validation.load.gpus import load_gpus
from gpufleet.validation.load.idle import why_not_joined, why_not_loaded
from gpufleet.validation.load.network import kind_of, load_network
from gpufleet.validation.load.outcome import NETWORK, TESTS, HostLoad, Load, Omission
from gpufleet.validation.load.rates import judge
from gpufleet.validation.registry import Check

# With two, a slow peer is told from a slow host.
PEERS = 2
NO_TORCH = Omission(
    reason="the host has no torch to do it with",
    fix='Give the host "stack": "auto" or, if it is unmanaged, a `python` that has torch.',
    is_expected=True,
)


def burn_in_checks(checks: Mapping[str, Check]) -> set[str]:
    """The checks of the load, and those of the hardware, whose faults the load may bring out."""
    return {name for name, check in checks.items() if check.load} | before_stack(checks)


def describe(remote: Remote, snapshot: Snapshot, timeout: float) -> Machine:
    uuids = [gpu.uuid for gpu in snapshot.driver.working_gpus]
    return remote.call(machine.describe, 3 * timeout)(uuids, 2 * timeout)


@dataclass(frozen=True)
class BurnIn:
    fleet: Fleet
    remotes: Mapping[str, Remote]
    checks: Mapping[str, Check]
    timeout: float
    with_peers: bool = False
    """For one host, which then all-reduces with accepted hosts that were not asked for."""

    def _due(self, before: Validation, name: str, selected: Collection[str]) -> set[str]:
        wanted = {one for one in selected if self.checks[one].load} - set(self.fleet.hosts[name].settings.ignore_checks)
        return {one for one in wanted if not before.fault(name, None, self.checks[one].needs)}

    def _hold(self, host: HostPlan) -> None:
        """So that no deploy starts a service under the load."""
        assert host.snapshot
        if host.host.settings.managed:
            leases.hold(self.remotes[host.host.name], host.snapshot)

    def _others(self, names: Collection[str]) -> dict[str, Snapshot]:
        """Probe the hosts that may have an acceptance to compare with. One that is silent is just no peer."""
        others = [name for name, host in self.fleet.hosts.items() if name not in names and host.deployed]
        return collect_snapshots(self.fleet, self.remotes, others, self.timeout)[0]

    def _again(self, names: list[str], snapshots: Mapping[str, Snapshot]) -> tuple[Plan, dict[str, HostError]]:
        """Look at those hosts anew, and at their torch. Minutes have passed, in which a job may have started."""
        fresh, lost = collect_snapshots(self.fleet, self.remotes, names, self.timeout, validated=names)
        return make_plan(self.fleet, {**snapshots, **fresh}), lost

    def _peers(self, host: HostPlan, snapshots: dict[str, Snapshot]) -> Iterator[HostPlan]:
        """Yield and hold the idle accepted hosts of its group that are like it."""
        name, groups = host.host.name, self.fleet.collective_groups()
        names = [
            other
            for other, snapshot in snapshots.items()
            if other != name and groups[other] == groups[name]
            if snapshot.acceptance and snapshot.acceptance.state == "accepted"
            if not any(one.pid for one in snapshot.services.values()) and not snapshot.state.refusal
            if NETWORK not in self.fleet.hosts[other].settings.ignore_checks
        ]
        plan, lost = self._again(names, snapshots)
        for other in names:
            peer = plan[other]
            is_free = (
                other not in lost and peer.snapshot and not peer.snapshot.lease.holder and not why_not_joined(peer)
            )
            if is_free and torch_interpreter(peer) and kind_of(peer) == kind_of(host):
                with suppress(HostError):
                    self._hold(peer)
                    yield peer

    def _prepare(self, before: Validation, due: Mapping[str, set[str]], loads: dict[str, HostLoad]) -> list[str]:
        """Return the hosts that can be loaded."""

        def prepare(name: str) -> None:
            host = before.plan[name]
            assert host.snapshot
            occupancy = Occupancy(host)
            whys = {gpu.uuid: why_not_loaded(gpu, host, occupancy) for gpu in host.own_gpus if host.on_gpus}
            loads[name].left_out = {uuid: why for uuid, why in whys.items() if why}
            if not all(whys.values()):  # a host that only serves stays free for deploys
                self._hold(host)
            loads[name].machine = describe(self.remotes[name], host.snapshot, self.timeout)

        able = [name for name in due if due[name] and torch_interpreter(before.plan[name])]
        ready, failures = on_each(able, prepare)
        for name in due.keys() - ready.keys():
            failure = failures.get(name)
            why = Omission(reason=failure.message, fix=failure.fix) if failure else NO_TORCH
            loads[name].no_gpus = loads[name].no_pairs = why
        return list(ready)

    def _network(self, groups: dict[str, Hashable], loads: dict[str, HostLoad], snapshots: dict[str, Snapshot]) -> None:
        plan, lost = self._again(list(groups), snapshots)
        for name in groups:
            silence = Omission(reason=lost[name].message, fix=lost[name].fix) if name in lost else None
            loads[name].no_pairs = silence or why_not_joined(plan[name])
        free = [name for name in groups if not loads[name].no_pairs]
        for name, refusal in on_each(free, lambda name: self._hold(plan[name]))[1].items():
            loads[name].no_pairs = Omission(reason=refusal.message, fix=refusal.fix)
        idle = [(group, plan[name]) for name, group in groups.items() if not loads[name].no_pairs]
        peers = list(islice(self._peers(idle[0][1], snapshots), PEERS)) if idle and self.with_peers else []
        load_network([*idle, *((idle[0][0], peer) for peer in peers)], self.remotes, loads, self.timeout)
        if peers:
            leases.release(*(peer.host.name for peer in peers))

    def _load(
        self, hosts: Mapping[str, Hashable], selected: Collection[str], minutes: float, earlier: dict[str, HostLoad]
    ) -> Load:
        # This also takes the first sample of the error counters.
        before = run.validate(self.fleet, self.remotes, self.checks, hosts, selected, False, self.timeout)[1]
        plan = before.plan
        snapshots = {name: found for name in hosts if (found := plan[name].snapshot) and name not in before.unreachable}
        loads = {name: earlier.get(name) or HostLoad(minutes=minutes, began=datetime.now(UTC)) for name in snapshots}
        for name, found in snapshots.items():
            loads[name].xids = found.xids
        due = {name: self._due(before, name, selected) for name in snapshots if name not in earlier}
        ready = self._prepare(before, due, loads)
        tests = {name: [test for check, test in TESTS.items() if check in due[name]] for name in ready}
        load_gpus(
            {name: plan[name] for name in ready if tests[name] and plan[name].on_gpus}, tests, self.remotes, loads
        )
        snapshots |= self._others(hosts) if ready or earlier else {}
        self._network({name: hosts[name] for name in ready if NETWORK in due[name]}, loads, snapshots)
        accepted = {name: one.acceptance.rates for name, one in snapshots.items() if one.acceptance}
        return judge(minutes, loads, plan, accepted)

    def run(
        self,
        hosts: Mapping[str, Hashable],
        selected: Collection[str],
        minutes: float,
        earlier: dict[str, HostLoad] | None = None,
        deep: bool = False,
    ) -> tuple[list[Finding], Validation]:
        """Hosts whose values in `hosts` are equal all-reduce with each other.

        Those in `earlier` are only judged again.
        """
        load = self._load(hosts, selected, minutes, earlier or {}) if minutes else Load(0)
        return run.validate(self.fleet, self.remotes, self.checks, hosts, selected, deep, self.timeout, load)
