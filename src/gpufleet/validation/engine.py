"""Running checks on snapshots, the plan and trial results, so that one cause gives one failure."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from gpufleet.agent.core.common import HostError
from gpufleet.diagnosis.quoting import mask
from gpufleet.fleet.fleet import Fleet
from gpufleet.plan.model import Plan, StackPlan
from gpufleet.services.base import PlannedService, Trial
from gpufleet.validation.counters import Rises
from gpufleet.validation.findings import Finding, Measurement, blocked, fail, ok, skip, unknown, untested
from gpufleet.validation.host import Group, Host, Untried, unread_part
from gpufleet.validation.load.outcome import Load
from gpufleet.validation.registry import COMMAND, PLAN, Check, Findings, Ran
from gpufleet.validation.rounds import TrialKey
from gpufleet.validation.stacks import all_stacks, stacks_behind
from gpufleet.validation.waivers import NO_LOAD

REACHABLE, STATE = "host.reachable", "host.state"
PREFIX_PARTS = {"stack", "stacks", "firewall", "services", "release"}
IGNORED = untested("the inventory ignores it")

Subject = PlannedService | StackPlan | None


def _ran(host: Host, check: Check) -> Ran:
    result = host.result(host.name, COMMAND.of(check.id))
    if result["error"]:
        raise Untried(result["error"])
    return Ran(result["status"], result["output"].rstrip("\n"))


def _findings_of(check: Check, call: Callable[[], Findings]) -> list[Finding]:
    """Run a check's function. Whatever it raises is one finding."""
    try:
        given = call()
        found = [given] if isinstance(given, Finding) else [] if given is None else list(given)
        if not all(isinstance(finding, Finding) for finding in found):
            raise TypeError("a check yields what ok(), warn(), fail(), skip() and unknown() return")
        if not all(isinstance(one, Measurement) for finding in found for one in finding.measurements):
            raise TypeError("a finding's measurements are made with Measurement()")
    except Untried as untried:
        return [unknown(*untried.args)]
    except (Exception, SystemExit) as error:
        message = f"the check itself failed: {type(error).__name__}: {error}"
        if check.built_in:  # its branches that find faults are the least run, so a crash most likely hides one
            return [fail(message, "This is a bug in gpufleet. Report it, and look at the host by hand.")]
        return [unknown(message)]
    return found


def _of_group(check: Check, group: Group) -> Iterator[Finding]:
    """A finding about no host of the group would be lost."""
    names = {"", *(host.name for host in group.hosts)}
    for finding in _findings_of(check, partial(check.function, group)):
        if finding.host not in names:
            raise ValueError(f"a finding is about {finding.host!r}, which is no host of {group.name}")
        yield finding


@dataclass
class Validation:
    fleet: Fleet
    plan: Plan
    checks: Mapping[str, Check]
    unreachable: Mapping[str, HostError]
    results: Mapping[TrialKey, Any]
    trials: Mapping[TrialKey, Trial] = field(default_factory=dict)
    deep: bool = False
    rises: Mapping[tuple[str, str], Rises] = field(default_factory=dict)
    """By host and check."""
    load: Load | None = None
    _outcomes: dict[tuple[str, str, int], list[Finding]] = field(default_factory=dict)
    _of_groups: dict[str, dict[str, list[Finding]]] = field(default_factory=dict)

    def findings(self, hosts: Collection[str], selected: Collection[str]) -> list[Finding]:
        """Narrowing a validation must not hide why something that it covers is broken."""
        found = [finding for name in hosts for finding in self.of_host(name, selected)]
        shown = set(found)
        for index, finding in enumerate(list(found)):
            cause = finding.cause
            if cause is None or cause in shown:
                continue
            shown.add(cause)
            if cause.host in hosts:
                found.append(cause)
            else:
                message = f"{cause.host}, which it depends on, fails {cause.check}: {cause.message}"
                found[index] = replace(finding, status="fail", message=message, fix=cause.fix, cause=None, service="")
        return found

    def fault(self, name: str, subject: Subject, check_ids: Iterable[str]) -> Finding | None:
        for check_id in check_ids:
            outcome = self._refusals(name) if check_id == PLAN else self._as_for(name, self.checks[check_id], subject)
            for finding in outcome:
                if finding.status == "fail" or finding.cause:
                    return finding.cause or finding
        return None

    def _as_for(self, name: str, check: Check, subject: Subject) -> list[Finding]:
        """Those of a check's findings that bear on a service, a stack or the whole host."""
        if check.kinds:
            applies = isinstance(subject, PlannedService) and isinstance(subject.spec, check.kinds)
            return self._outcome(name, check, subject) if applies else []
        if check.per != "stack":
            return self._outcome(name, check, None)
        stacks = [subject] if isinstance(subject, StackPlan) else stacks_behind(self.plan[name], subject)
        return [finding for stack in stacks for finding in self._outcome(name, check, stack)]

    def _subjects(self, name: str, check: Check) -> Iterable[Subject]:
        if check.per == "stack":
            return all_stacks(self.plan[name])
        services = [service for service in self.plan[name].services if isinstance(service.spec, check.kinds)]
        return services if check.kinds and not check.on_host else [*services, None]

    def of_host(self, name: str, selected: Collection[str]) -> Iterator[Finding]:
        refusals = [refusal for refusal in self._refusals(name) if refusal.check in selected]
        yield from refusals
        refused = {refusal.check for refusal in refusals}
        for check in (check for check in self.checks.values() if check.id in selected and check.id not in refused):
            found = [one for subject in self._subjects(name, check) for one in self._outcome(name, check, subject)]
            none = (
                "the check applies to none of the host's stacks"
                if check.per == "stack"
                else "the host has no such service"
            )
            yield from dict.fromkeys(found or self._label(name, check.id, [skip(none)]))

    def _label(
        self, name: str, check_id: str, findings: Iterable[Finding], service: PlannedService | None = None
    ) -> list[Finding]:
        if check_id in self.fleet.hosts[name].settings.ignore_checks:
            findings = [IGNORED]
        whose, command = service.name if service else "", self.checks[check_id].command

        def safe(finding: Finding) -> str:
            """Faults quote other programs' errors, and a site's check may quote its command."""
            return (
                mask(str(finding.message))
                if command or finding.status not in ("pass", "skip")
                else str(finding.message)
            )

        return [
            replace(one, message=safe(one), fix=str(one.fix or ""), host=name, check=check_id, service=whose)
            for one in findings
        ]

    def _refusals(self, name: str, only: str | None = None) -> list[Finding]:
        found = []
        for problem in (problem for problem in self.plan[name].problems if only in (None, problem.check)):
            silence = self.fault(problem.silent_peer, None, [REACHABLE]) if problem.silent_peer else None
            cause = silence or self.fault(name, None, problem.rests_on)
            own = (unknown if problem.unmeasured else fail)(problem.message, problem.fix)
            found += self._label(name, problem.check, [blocked(cause) if cause else own])
        return found

    def _outcome(self, name: str, check: Check, subject: Subject) -> list[Finding]:
        if self.plan[name].problems and (refusals := self._refusals(name, check.id)):
            return refusals
        key = (name, check.id, id(subject))
        if key not in self._outcomes:
            service = subject if isinstance(subject, PlannedService) else None
            self._outcomes[key] = self._label(name, check.id, self._run(name, check, subject), service)
        return self._outcomes[key]

    def _judged(self, name: str, check: Check, subject: Subject) -> Host | Finding:
        """The host as the check sees it, or else why the check cannot look at it."""
        plan = self.plan[name]
        if plan.host.settings.maintenance:
            return skip("the host is in maintenance")
        if name in self.unreachable:
            if check.id == REACHABLE:
                return fail(self.unreachable[name].message, self.unreachable[name].fix)
            cause = self.fault(name, None, [REACHABLE])
            return blocked(cause) if cause else skip("the host does not answer")
        if plan.snapshot is None:
            return unknown("the host was not examined")
        if check.deep and not self.deep:
            return skip("the check runs only with --deep")
        if check.load and self.load is None:
            return skip("the check runs only in `invoke burn-in`")
        if check.load and self.load and not self.load.minutes:
            return untested(NO_LOAD)
        # Nothing that a foreign or untrusted prefix holds says anything about this entry.
        rests_on_prefix = plan.snapshot.state.refusal and (check.kinds or PREFIX_PARTS & set(check.reads))
        if cause := self.fault(name, subject, [*[STATE] * bool(rests_on_prefix), *check.needs]):
            return blocked(cause)
        if PLAN in check.needs and check.kinds and any(problem.unmeasured for problem in plan.problems):
            return unknown("the host's plan is unknown, since the GPUs could not be read")
        return unread_part(plan.snapshot, check.reads) or Host(self, plan, plan.snapshot)

    def _run(self, name: str, check: Check, subject: Subject) -> list[Finding]:
        host = self._judged(name, check, subject)
        if isinstance(host, Finding):
            return [host]
        if check.per == "group":
            if check.id not in self._of_groups:
                self._of_groups[check.id] = self._run_on_groups(check)
            return self._of_groups[check.id].get(name) or [skip("there is no host to compare it with")]
        if check.per == "stack":
            found = _findings_of(check, partial(check.function, host, subject))
            if isinstance(subject, StackPlan) and subject is not host.plan.stack:
                return [one if one.cause else replace(one, message=f"{subject.id}: {one.message}") for one in found]
            return found
        if isinstance(subject, PlannedService):
            passed = ok(f"{subject.name}: {check.summary}")
            return _findings_of(check, partial(check.function, host, subject)) or [passed]
        if check.on_host:
            return _findings_of(check, partial(check.on_host, host))
        found = _findings_of(check, lambda: check.function(host, *([_ran(host, check)] if check.command else [])))
        return found or [ok(check.summary)]

    def _run_on_groups(self, check: Check) -> dict[str, list[Finding]]:
        """Each host's findings from all its groups. A fault with the same fix as in an earlier group is told once."""
        by_host: dict[str, list[Finding]] = defaultdict(list)
        for group, names in self.fleet.groups.items():
            hosts = [host for name in names if isinstance(host := self._judged(name, check, None), Host)]
            if len(hosts) < 2:
                continue
            found = _findings_of(check, partial(_of_group, check, Group(group, tuple(hosts))))
            for host in hosts:
                told = {(one.status, one.fix) for one in by_host[host.name] if one.fix}
                own = [one for one in found if one.host in ("", host.name) and (one.status, one.fix) not in told]
                by_host[host.name] += own
        return {name: found or [ok(check.summary)] for name, found in by_host.items()}
