"""Running checks on snapshots, the plan and trial results, so that one cause gives one failure."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from gpufleet.agent.core.common import HostError
from gpufleet.diagnosis.quoting import mask
from gpufleet.fleet.fleet import Fleet
from gpufleet.plan.model import Plan, StackPlan
from gpufleet.services.base import PlannedService, Trial
from gpufleet.validation.findings import Finding, blocked, fail, ok, skip, unknown
from gpufleet.validation.groups import odd_ones_out
from gpufleet.validation.host import Host, Untried
from gpufleet.validation.registry import PLAN, Check, Ran
from gpufleet.validation.stacks import all_stacks, stacks_behind

REACHABLE, STATE = "host.reachable", "host.state"
PREFIX_PARTS = {"stack", "firewall", "services", "release"}
IGNORED = skip("the inventory ignores it")

# A service or a host's name, and a label.
Subject = PlannedService | StackPlan | None
TrialKey = tuple[PlannedService | str, str]


def _ran(host: Host, check: Check) -> Ran:
    result = host.trial(host.name, check.id)
    if result["error"]:
        raise Untried(result["error"])
    return Ran(result["status"], result["output"].rstrip("\n"))


@dataclass
class Validation:
    fleet: Fleet
    plan: Plan
    checks: Mapping[str, Check]
    unreachable: Mapping[str, HostError]
    results: Mapping[TrialKey, dict[str, Any]]
    trials: Mapping[TrialKey, Trial] = field(default_factory=dict)
    deep: bool = False
    _outcomes: dict[tuple[str, str, int], list[Finding]] = field(default_factory=dict)

    @cached_property
    def differences(self) -> dict[str, list[str]]:
        return odd_ones_out(self.fleet, self.plan)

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
        return [*services, None] if check.on_host else services

    def of_host(self, name: str, selected: Collection[str]) -> Iterator[Finding]:
        refusals = [refusal for refusal in self._refusals(name) if refusal.check in selected]
        yield from refusals
        refused = {refusal.check for refusal in refusals}
        for check in (check for check in self.checks.values() if check.id in selected and check.id not in refused):
            found = [one for subject in self._subjects(name, check) for one in self._outcome(name, check, subject)]
            none = "it applies to none of the host's stacks" if check.per == "stack" else "the host has no such service"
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

    def _run(self, name: str, check: Check, subject: Subject) -> list[Finding]:
        plan = self.plan[name]
        if plan.host.settings.maintenance:
            return [skip("the host is in maintenance")]
        if name in self.unreachable:
            if check.id == REACHABLE:
                return [fail(self.unreachable[name].message, self.unreachable[name].fix)]
            cause = self.fault(name, None, [REACHABLE])
            return [blocked(cause) if cause else skip("the host does not answer")]
        if plan.snapshot is None:
            return [unknown("the host was not examined")]
        if check.deep and not self.deep:
            return [skip("it runs only with --deep")]
        # Nothing that a foreign or untrusted prefix holds says anything about this entry.
        rests_on_prefix = plan.snapshot.state.refusal and (check.kinds or PREFIX_PARTS & set(check.reads))
        if cause := self.fault(name, subject, [*[STATE] * bool(rests_on_prefix), *check.needs]):
            return [blocked(cause)]
        if PLAN in check.needs and check.kinds and any(problem.unmeasured for problem in plan.problems):
            return [unknown("its plan is unknown, since the GPUs could not be read")]
        for part in check.reads:
            if error := plan.snapshot.errors.get(part):
                fix = "Try again with a longer --timeout." if error.startswith("no result within") else "Fix that."
                return [unknown(f"the probe could not read its {part}: {error}", fix)]

        service = subject if isinstance(subject, PlannedService) else None
        function = check.on_service if service else check.on_host
        assert function
        host = Host(self, plan, plan.snapshot)
        try:
            more = [subject] if service or check.per == "stack" else [_ran(host, check)] if check.command else []
            given: Any = function(host, *more)
            found = [given] if isinstance(given, Finding) else [] if given is None else list(given)
            if not all(isinstance(finding, Finding) for finding in found):
                raise TypeError("a check yields what ok(), warn(), fail(), skip() and unknown() return")
        except Untried as untried:
            return [unknown(str(untried))]
        except (Exception, SystemExit) as error:
            message = f"the check itself failed: {type(error).__name__}: {error}"
            if check.built_in:  # its branches that find faults are the least run, so a crash most likely hides one
                return [fail(message, "This is a bug in gpufleet. Report it, and look at the host by hand.")]
            return [unknown(message)]
        if found or check.per == "stack" or (check.kinds and not service):
            return found
        return [ok(f"{service.name}: {check.summary}" if service else check.summary)]
