"""What healing may do after a round. It is decided from that round alone, and from how often a host was tried."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime

from gpufleet.plan.batches import hosts_in
from gpufleet.plan.changes import Changes
from gpufleet.plan.withdrawals import doubt_of, faulty_gpus, running_on
from gpufleet.services.base import PlannedService, of_kind
from gpufleet.services.fastchat import Worker
from gpufleet.services.gateway import ROUTES, Gateway
from gpufleet.services.language import AnswersPrompts
from gpufleet.validation.engine import Validation
from gpufleet.validation.findings import Finding
from gpufleet.validation.repairs import HostRepairs, plan_repairs
from gpufleet.watch.rounds import Memory, Step
from gpufleet.watch.summary import is_being_changed

# The wait before a host's second repair or return. It doubles with each further one.
FIRST_WAIT_SECONDS = 600
LONGEST_WAIT_SECONDS = 6 * 3600
# After as long without one, the count begins anew.
FORGIVEN_SECONDS = 86400
# Without these a service would not come up.
NEEDED_TO_RETURN = ("driver.", "stack.packages", "model.files", "host.state", "host.ports", "host.memory")


@dataclass
class Withdrawal:
    members: list[PlannedService]
    """The replica on each of its hosts, the head first."""
    reason: str
    faulty: list[str]
    """The UUIDs of the GPUs at fault."""
    covering: list[str]
    """The hosts that serve its models meanwhile."""


@dataclass
class Decision:
    withdrawals: list[Withdrawal] = field(default_factory=list)
    returns: dict[str, list[str]] = field(default_factory=dict)
    """The services, by host."""
    repairs: dict[str, HostRepairs] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def within(self, earlier: "Decision", held: Collection[str]) -> "Decision":
        """The steps that an earlier round called for too, and whose hosts are all held."""
        replicas = {(one.members[0].host, one.members[0].name) for one in earlier.withdrawals}
        return Decision(
            [
                one
                for one in self.withdrawals
                if (one.members[0].host, one.members[0].name) in replicas
                and all(name in held for name in [*(member.host for member in one.members), *one.covering])
            ],
            {name: own for name, own in self.returns.items() if own == earlier.returns.get(name)},
            {
                name: own
                for name, own in self.repairs.items()
                if name in earlier.repairs and own.steps == earlier.repairs[name].steps
            },
        )

    @property
    def steps(self) -> list[tuple[str, Step]]:
        steps: list[tuple[str, Step]] = [(one.host, "take out") for out in self.withdrawals for one in out.members]
        steps += [(name, "put back") for name in self.returns]
        steps += [(name, "repair") for name in self.repairs]
        return list(dict.fromkeys(steps))


class _Healer:
    def __init__(
        self, findings: list[Finding], validation: Validation, memory: Memory, max_out: str, now: float
    ) -> None:
        self.validation, self.plan, self.memory, self.now = validation, validation.plan, memory, now
        self.findings: dict[str, list[Finding]] = defaultdict(list)
        for finding in findings:
            self.findings[finding.host].append(finding)
        self.watched = [name for name in self.findings if not self.plan[name].host.settings.maintenance]
        deployed = {name: host for name, host in self.plan.items() if host.host.deployed}
        self.cap = hosts_in(max_out, len(deployed)) or int(max_out.endswith("%") and max_out != "0%")
        self.out = {
            name
            for name, host in deployed.items()
            if (host.snapshot.withdrawn if host.snapshot else name in memory.out)
        }
        self.pools: dict[str, list[PlannedService]] = defaultdict(list)
        for service in (one for host in self.plan.values() for one in host.services):
            for pool in self._pools_of(service):
                self.pools[pool].append(service)
        self.decision = Decision()

    def _pools_of(self, service: PlannedService) -> list[str]:
        """As it was deployed: the inventory may have been edited since."""
        snapshot = self.plan[service.host].snapshot
        seen = snapshot.services.get(service.name) if snapshot else None
        return seen.pools if seen else service.spec.pools(service)

    def _findings_of(self, service: PlannedService) -> list[Finding]:
        """But for its settings. Others than the inventory's keep no service from working."""
        own = (one for one in self.findings.get(service.host, []) if one.service == service.name)
        return [one for one in own if one.check != "service.config"]

    def _is_broken(self, service: PlannedService) -> bool:
        return any(one.status == "fail" for one in self._findings_of(service))

    def _outage(self) -> str | None:
        """The fault is then more likely the network's, or this machine's."""
        silent = {name for name in self.watched if name in self.validation.unreachable}
        broken = {
            name
            for name in self.watched
            for one in self.plan[name].services
            if self._is_broken(one) and not self._is_withdrawn(one)
        }
        down = len(silent | broken)
        return f"{down} of {len(self.watched)} hosts seem down" if 1 < down > len(self.watched) / 2 else None

    def _is_withdrawn(self, service: PlannedService) -> bool:
        snapshot = self.plan[service.host].snapshot
        return bool(snapshot and service.name in snapshot.withdrawn)

    def _is_routed(self, service: PlannedService) -> bool:
        """By each gateway that tells its routes. If it has gateways, one must."""
        asked = [self.validation.results.get((gateway, ROUTES)) for gateway in of_kind(service.clients, Gateway)]
        told = [found["replicas"] for found in asked if found and not found["error"]]
        wanted = (service.host, service.name, "up")
        is_up = all(any((one["host"], one["name"], one["state"]) == wanted for one in routes) for routes in told)
        return is_up and bool(told or not asked)

    def _works(self, service: PlannedService) -> bool:
        """It was seen in this round to answer rightly, on healthy GPUs, and gets requests."""
        own, spec = self._findings_of(service), service.spec
        passed = {one.check for one in own if one.status in ("pass", "warn")}
        answers = map(spec.check_of, spec.tasks) if isinstance(spec, AnswersPrompts) else ["torchserve.predict"]
        is_listed = "fastchat.registry" in passed if isinstance(spec, Worker) else self._is_routed(service)
        hosts = [(self.plan[one.host], one) for one in service.members or [service]]
        is_sound = not any(doubt_of(host, running_on(host, one)) or self._is_withdrawn(one) for host, one in hosts)
        has_failed = any(one.status == "fail" or one.cause for one in own)
        return bool(passed.intersection(answers)) and is_listed and is_sound and not has_failed

    def _covering(self, service: PlannedService, without: str = "") -> list[str] | None:
        """The hosts of a working replica of each of its models. None if it is the last of one."""
        pools = self._pools_of(service)
        others = ([one for one in self.pools[pool] if one is not service and one.host != without] for pool in pools)
        found = [next(filter(self._works, candidates), None) for candidates in others]
        covering = [member.host for one in found if one for member in one.members or [one]]
        return list(dict.fromkeys(covering)) if pools and all(found) else None

    def _obstacle(self, step: Step, hosts: list[str], services: list[PlannedService]) -> str | None:
        """What stands against any step on those hosts."""
        peers = [one.host for service in services for pool in self._pools_of(service) for one in self.pools[pool]]
        for name in dict.fromkeys([*hosts, *peers]):
            snapshot = self.plan[name].snapshot
            if snapshot and is_being_changed(self.plan[name]):
                return f"{snapshot.lease.holder or 'another command'} is changing {name}"
            if name in hosts and (name not in self.watched or snapshot is None):
                return f"{name} {'does not answer' if name in self.watched else 'is not watched'}"
            if name in hosts and snapshot and (snapshot.state.refusal or snapshot.quarantined):
                return f"{name} is not accepted, or is not this inventory's"
        for name in hosts:
            tries = self.memory.attempts.get(name, {}).get(step, [])
            due = tries[-1] + min(FIRST_WAIT_SECONDS << len(tries) - 1, LONGEST_WAIT_SECONDS) if tries else 0
            if self.now < due:
                count = f"{len(tries)} time{'s' * (len(tries) > 1)}"
                return f"that was done {count} lately, so it waits until {datetime.fromtimestamp(due, UTC):%H:%M} UTC"
        return None

    def _withdraw(self, service: PlannedService, outage: str | None) -> None:
        members = service.members or [service]
        on_each = {one.host: faulty_gpus(self.plan[one.host], running_on(self.plan[one.host], one)) for one in members}
        faults = {name: "; ".join(found.values()) for name, found in on_each.items() if found}
        seen = [host.snapshot.services.get(service.name) for one in members if (host := self.plan[one.host]).snapshot]
        if not faults or all(one is None or one.state == "stopped" for one in seen):
            return
        hosts, covering = [one.host for one in members], self._covering(service)
        obstacle = outage or self._obstacle("take out", hosts, [service])
        if not obstacle and covering is None:
            obstacle = "no other replica of its model is known to work"
        if not obstacle and not self.out.issuperset(hosts) and len(self.out.union(hosts)) > self.cap:
            obstacle = f"{len(self.out.union(hosts))} hosts would be out, and --max-out allows {self.cap}"
        for name in faults:
            said = (
                f"{service.name} stays in traffic: {obstacle}" if obstacle else f"taking {service.name} out of traffic"
            )
            self.decision.notes[name].append(said)
        if not obstacle:
            reason = "; ".join(f"on {name}, " * (len(hosts) > 1) + fault for name, fault in faults.items())
            faulty = [uuid for found in on_each.values() for uuid in found]
            self.decision.withdrawals.append(Withdrawal(members, reason, faulty, covering or []))
            self.out.update(hosts)

    def _return(self, service: PlannedService, outage: str | None) -> None:
        members = service.members or [service]
        hosts = [one.host for one in members]
        if not any(map(self._is_withdrawn, members)) or any(service.name in self.plan[name].unwell for name in hosts):
            return
        failures = (one for name in hosts for one in self.findings.get(name, []) if one.status == "fail")
        failed = next(
            (f"{one.host} fails {one.check}" for one in failures if one.check.startswith(NEEDED_TO_RETURN)), None
        )
        obstacle = outage or failed or self._obstacle("put back", hosts, [service])
        for name in hosts:
            self.decision.notes[name].append(
                f"{service.name} stays out: {obstacle}" if obstacle else f"putting {service.name} back"
            )
            if not obstacle:
                self.decision.returns.setdefault(name, []).append(service.name)

    def _harm_of_a_deploy(self, repairs: HostRepairs) -> str | None:
        """Restoring a host's files restarts what had loaded them, and starts what is stopped."""
        host, name = repairs.plan, repairs.plan.host.name
        changes = Changes.of(host, self.validation.fleet.workspace)
        assert changes
        if any(one.deploying for one in self.decision.repairs.values()) or host.partners:
            return "it spans hosts" if host.partners else "another host is restored first"
        if name not in self.out and len(self.out) >= self.cap:
            return f"--max-out allows {self.cap} hosts to be out"
        rebuilt = [one.name for stack in repairs.rebuilds for one in host.services_on(stack)]
        for service in (one for one in host.services if one.name in {*changes.starts, *rebuilt}):
            seen = changes.snapshot.services.get(service.name)
            if seen and seen.state == "stopped" and service.name not in host.withheld:
                return f"that would start {service.name}, which is stopped"
            has_failed = any(
                one.service == service.name and one.status == "fail" and one.repair and one.repair.action == "restart"
                for one in self.findings[name]
            )
            if service.listener and not has_failed and self._covering(service, without=name) is None:
                return f"that would restart {service.name}, and no other host is known to serve for it"
        return None

    def _repair(self, name: str, outage: str | None) -> None:
        if not any(one.status == "fail" and one.repair for one in self.findings[name]):
            return
        repairs, host = plan_repairs(name, self.findings[name], self.validation), self.plan[name]
        obstacle = outage or self._obstacle("repair", [name, *host.partners], host.services)
        restarting = [one for one in self.decision.repairs.values() if one.restarts or one.deploying]
        if not obstacle and repairs.restarts and len(restarting) >= max(1, self.cap - len(self.out)):
            obstacle = "other hosts restart first"
        if not obstacle and repairs.deploying and (harm := self._harm_of_a_deploy(repairs)):
            self.decision.notes[name].append(f"its files are not restored: {harm}")
            gentle = [
                one
                for one in self.findings[name]
                if not one.repair or one.repair.action in ("unlock", "fix", "restart")
            ]
            repairs = plan_repairs(name, gentle, self.validation)
        if repairs.steps:
            self.decision.notes[name].append(f"no repair: {obstacle}" if obstacle else "; ".join(repairs.steps))
        if repairs.steps and not obstacle:
            self.decision.repairs[name] = repairs

    def decide(self) -> Decision:
        outage = self._outage()
        ours = [name for name in self.watched if self.plan[name].host.deployed and self.plan[name].snapshot]
        for service in (one for name in ours for one in self.plan[name].services if one.members[:1] in ([], [one])):
            self._withdraw(service, outage)
            self._return(service, outage)
        # The next round sees what those steps have left, and a repair must not restart what covers for them.
        for name in ours if not self.decision.steps else ():
            self._repair(name, outage)
        return self.decision


def decide(findings: list[Finding], validation: Validation, memory: Memory, max_out: str, now: float) -> Decision:
    return _Healer(findings, validation, memory, max_out, now).decide()
