"""The steps of one host's onboarding, and its verdict."""

import sys
from collections.abc import Collection
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from pydantic import ValidationError

from gpufleet.agent.actions import claim, firewall
from gpufleet.agent.core.common import HostError
from gpufleet.cli.context import Context
from gpufleet.cli.deploy import own_deploy, run_deploy
from gpufleet.errors import UsageError
from gpufleet.plan.changes import Changes
from gpufleet.plan.firewall import shuts_out, source_of
from gpufleet.plan.refusals import refusals
from gpufleet.report.acceptance import AcceptanceReport
from gpufleet.resources import BUNDLED
from gpufleet.rollout.driver import Driver, RebootNeeded
from gpufleet.rollout.gateways import Gateways
from gpufleet.rollout.maintenance import is_in_service, withdraw
from gpufleet.rollout.snapshots import PATIENT_SECONDS, collect_settled
from gpufleet.snapshot.records import Acceptance
from gpufleet.transport import leases
from gpufleet.transport.reply import StepFailed, Unreachable
from gpufleet.validation import run
from gpufleet.validation.acceptance import basis_of, before_services, before_stack, own_findings, reasons_against
from gpufleet.validation.engine import Validation
from gpufleet.validation.findings import Finding, fail
from gpufleet.validation.load.burn_in import BurnIn, burn_in_checks, describe
from gpufleet.validation.load.outcome import BURN, HostLoad, Load
from gpufleet.validation.waivers import NO_LOAD, untested_gpus


class Refused(Exception):
    pass


class Onboarding:
    """Each step looks at the host first, so a second run does only what is left."""

    def __init__(self, context: Context, name: str, timeout: int, minutes: float) -> None:
        self.context, self.name, self.timeout, self.minutes = context, name, timeout, minutes
        self.load: Load | None = None
        self.remote = context.remotes[name]
        self.findings: dict[str, list[Finding]] = {}
        self._say("examining it")
        snapshots, failures = collect_settled(context.fleet, context.remotes, [name], [name])
        if failures:
            raise HostError(f"{name}: {failures[name].message}", failures[name].fix)
        self.snapshot = snapshots[name]
        before = self.snapshot.acceptance
        # Onboarding an accepted host asks for a new verdict.
        is_unfinished = before and before.state != "accepted"
        self.record = (
            before if before and is_unfinished else Acceptance(state="pending", rates=before.rates if before else [])
        )
        self.was_serving = is_in_service(self.snapshot) and (self.record.state != "checked" or self.record.was_serving)

    def _say(self, text: str) -> None:
        print(f"==> {self.name}: {text}", flush=True)

    def _note(self, **changes: object) -> None:
        self.record = self.record.model_copy(update=changes)
        layout, record = self.snapshot.layout, self.record.to_json()
        self.remote.call(claim.record_acceptance, PATIENT_SECONDS)(layout=layout, record=record)

    @property
    def all_findings(self) -> list[Finding]:
        return [finding for found in self.findings.values() for finding in found]

    def _check(self, selected: Collection[str], deep: bool = False) -> None:
        context, fleet = self.context, self.context.fleet
        with redirect_stdout(sys.stderr):
            checked = run.validate(
                fleet, context.remotes, context.checks, {self.name: ""}, selected, deep, self.timeout
            )
        self._take(checked[1], selected)

    def _take(self, validation: Validation, selected: Collection[str]) -> None:
        self.validation = validation
        found = own_findings(self.validation, self.name, selected)
        self.findings |= {
            check: [one for one in found if one.check == check] for check in {one.check: 0 for one in found}
        }

    def _demand(self, selected: Collection[str], deep: bool = False) -> None:
        self._check(selected, deep)
        self._go_on()

    def _go_on(self) -> None:
        if reasons_against(self.all_findings):
            raise Refused

    def _refuse_for(self, check: str, message: str, fix: str) -> Refused:
        self.findings.setdefault(check, []).append(replace(fail(message, fix), host=self.name, check=check))
        return Refused()

    def _deploy(self, deploy: Path) -> bool:
        status = run_deploy(self.context, deploy, [self.name])
        if status == 2:
            raise UsageError(f"{deploy.name} cannot be run; see above")
        leases.hold(self.remote, self.snapshot, again=True)
        return status == 0

    def _provide_driver(self, may_reboot: bool) -> None:
        try:
            driver = Driver(self.context.fleet, self.remote, self.snapshot)
            self._say(driver.plan.summary)
            if driver.plan.needs_change:
                driver.provide(may_reboot)
        except (RebootNeeded, Unreachable) as failure:  # neither is a verdict
            raise HostError(f"{self.name}: {failure.message}", failure.fix) from None
        except HostError as failure:
            self._check(before_stack(self.context.checks))
            message = failure.reason if isinstance(failure, StepFailed) else failure.message
            raise self._refuse_for("driver.module", message, failure.fix or "See above.") from None

    def _check_deeply(self) -> None:
        selected = before_services(self.context.checks)
        basis = basis_of(self.validation.plan[self.name], selected)
        deep = {name for name in selected if self.context.checks[name].deep}
        if self.record.basis == basis:
            self._say("it has passed the deep checks already")
            for one in self.record.findings:
                self.findings.setdefault(one["check"], []).append(Finding.from_json(one))
            self._demand(selected - deep)
        else:
            self._say("running the deep checks")
            self._demand(selected, deep=True)
        # Earlier releases read a finding only without measurements.
        stored = (one.to_json() for one in self.all_findings if one.check in deep)
        passed = [{key: value for key, value in one.items() if value != []} for one in stored]
        self._note(basis=basis, findings=passed, load=self.record.load if self.record.basis == basis else None)

    def _passed_load(self) -> dict[str, HostLoad]:
        """That of an unfinished onboarding, if it is recent, was as long, and left out no GPU."""
        with suppress(ValidationError):
            found = HostLoad.model_validate(self.record.load)
            is_recent = found.began and datetime.now(UTC) - found.began < timedelta(days=1)
            if is_recent and self.minutes and found.gpus and found.minutes >= self.minutes and not found.left_out:
                return {self.name: found}
        return {}

    def _burn_in(self) -> None:
        context, earlier = self.context, self._passed_load()
        selected = burn_in_checks(context.checks)
        self._say(
            "it has passed the burn-in already" if earlier else "running the burn-in" if self.minutes else NO_LOAD
        )
        with redirect_stdout(sys.stderr):
            burning = BurnIn(context.fleet, context.remotes, context.checks, self.timeout, with_peers=True)
            minutes = earlier[self.name].minutes if earlier else self.minutes
            self._take(burning.run({self.name: ""}, selected, minutes, earlier)[1], selected)
        self.load = self.validation.load
        self.record = self.record.model_copy(update={"load": None})
        if self.name in self.validation.unreachable and self.load and self.name in self.load.hosts:
            fix = "Read its BMC's event log, and check its power supplies and cooling."
            raise self._refuse_for(BURN, "the host stopped answering during the burn-in", fix)
        self._go_on()
        own = self.load.hosts.get(self.name) if self.load else None
        self._note(state="checked", was_serving=self.was_serving, load=own and own.model_dump(mode="json"))

    def _accept(self) -> None:
        """A rate that was not measured anew stays, for the next acceptance to be held against."""
        plan = self.validation.plan[self.name]
        measured = [one.rate for one in self.load.comparisons.get(self.name, [])] if self.load else []
        present = {gpu.uuid for gpu in plan.own_gpus}
        rates = {(one.name, one.subject): one for one in [*self.record.rates, *measured]}.values()
        kept = [one for one in rates if present.issuperset(one.subject.split())]
        self._note(state="accepted", reasons=[], rates=kept, load=None, untested=untested_gpus(plan, self.load))

    def report(self) -> AcceptanceReport:
        own = self.load.hosts.get(self.name) if self.load else None
        machine = own.machine if own else None
        with suppress(HostError):  # the report says so
            snapshot = self.validation.plan[self.name].snapshot or self.snapshot
            machine = machine or describe(self.remote, snapshot, self.timeout)
        return AcceptanceReport(self.name, self.all_findings, self.validation, self.load, machine)

    def _open_firewalls(self) -> None:
        plan = self.validation.plan
        for name in {upstream.host for service in plan[self.name].services for upstream in service.upstreams}:
            snapshot, source = plan[name].snapshot, source_of(plan[self.name])
            if snapshot and source and shuts_out(plan[name], plan[self.name]):
                peers = {self.name: source}
                self.context.remotes[name].run(firewall.admit, PATIENT_SECONDS)(layout=snapshot.layout, peers=peers)

    def _serve(self) -> None:
        self._say("starting its services")
        self._open_firewalls()
        deployed = self._deploy(own_deploy())
        done = {name for name, check in self.context.checks.items() if check.deep or check.load} | {
            "stack.packages",
            "extensions.abi",
        }
        self._demand(set(self.context.checks) - done)
        if not deployed:
            raise self._refuse_for("service.running", "its deploy failed", "Fix what the deploy says above.")

    def _refusals(self) -> None:
        """Those that would stop the deploy of its services, before the long steps."""
        plan = self.validation.plan[self.name]
        changes = Changes.of(plan, self.context.workspace)
        assert changes
        changes.snapshot.acceptance = None
        for problem in refusals(changes):
            self._refuse_for(problem.check, problem.message, problem.fix)
        self._go_on()

    def run(self, may_reboot: bool) -> None:
        leases.hold(self.remote, self.snapshot)
        if (not self.was_serving or self.snapshot.state.damaged("acceptance")) and self.record.state == "pending":
            self._note()
        try:
            self._provide_driver(may_reboot)
            self._demand(before_stack(self.context.checks))
            self._refusals()
            self._say("installing its stack")
            if not self._deploy(BUNDLED / "deploys/stack.py"):
                raise self._refuse_for("stack.packages", "its stack could not be installed", "Fix what it says above.")
            self._check_deeply()
            self._burn_in()
            self._serve()
        except Refused:
            reasons = [{"check": one.check, "message": one.message} for one in reasons_against(self.all_findings)]
            started = self.record.state == "checked" and not self.was_serving
            if self.load and self.name in self.validation.unreachable:
                return  # its unfinished onboarding keeps it out, and the vendor needs the report
            self._note(state="refused", reasons=reasons)
            if started:
                plan, remotes = self.validation.plan, self.context.remotes
                with Gateways(self.context.fleet, plan, remotes).following(self.name, self.snapshot):
                    withdraw(remotes, self.name, self.snapshot, plan[self.name].services)
        else:
            self._accept()
