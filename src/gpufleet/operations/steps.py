"""The pyinfra operations. Each decides from the host's snapshot whether there is anything to do."""

from contextlib import suppress
from functools import partial
from typing import Unpack

from gpufleet.agent.actions import release, repair
from gpufleet.agent.core.common import HostError
from gpufleet.operations.operation import Step, Work, warn
from gpufleet.operations.pyinfra_adapter import switches_of
from gpufleet.plan.diff import host_diff
from gpufleet.plan.refusals import left_out, switch_refusals
from gpufleet.rollout import traffic
from gpufleet.rollout.deadlines import STOP_SECONDS, STORED_STEP_SECONDS
from gpufleet.rollout.deploy import Unfit
from gpufleet.rollout.driver import Driver
from gpufleet.rollout.install import release_without_services
from gpufleet.rollout.maintenance import is_in_service, snapshot_of_leaving, withdraw
from gpufleet.rollout.readiness import wait_until_ready
from gpufleet.rollout.snapshots import PATIENT_SECONDS
from gpufleet.services.base import of_kind
from gpufleet.services.gateway import Gateway
from gpufleet.text import printable
from gpufleet.transport.compat import GlobalArguments, Outcome


def _settle_records(step: Step) -> None:
    """Add an operation for them before whichever step comes first. Taking the lease records the prefix's owner."""

    def decide(step: Step) -> Work | None:
        fix = partial(step.remote.run(repair.fix_records, PATIENT_SECONDS), step.changes.snapshot.layout)
        return step.leased(fix) if step.changes.records_are_due else None

    if step.is_examined and step.changes.records_are_due and step.name not in step.context.settled:
        step.context.settled.add(step.name)
        Step("", step.arguments | {"name": "Fix the records"}).add(decide)


def refuse_unfit_host(*, stack_only: bool = False, **arguments: Unpack[GlobalArguments]) -> Outcome:
    """Fail a host that cannot take its plan, before any step changes it."""
    step = Step("Check that the host can take its plan", arguments)
    for note in step.changes.notes if step.is_examined else []:
        if note.fix:
            warn(step.host, str(HostError(note.message, note.fix)))
    return step.add(lambda step: step.deploy.require_fit(step.name, stack_only))


def install_stack(**arguments: Unpack[GlobalArguments]) -> Outcome:
    """Build each of the host's stacks in a folder of its own, or restore what was changed in it."""

    def decide(step: Step) -> Work | None:
        return step.leased(partial(step.deploy.installer.stacks, step.changes)) if step.changes.stack_is_due else None

    step = Step("Install the stack", arguments)
    _settle_records(step)
    return step.add(decide)


def publish_stack(**arguments: Unpack[GlobalArguments]) -> Outcome:
    """Make the stack current on a host without services. Services move to a new stack only by `switch_release`."""

    def decide(step: Step) -> Work | None:
        layout, wanted = step.changes.snapshot.layout, release_without_services(step.changes)
        switch = step.remote.run(release.switch, STOP_SECONDS)
        return step.leased(partial(switch, layout, wanted, {}, {}, [], step.deploy.began)) if wanted else None

    return Step("Make the stack current", arguments).add(decide)


def install_models(**arguments: Unpack[GlobalArguments]) -> Outcome:
    """Put the services' models and archives in place."""

    def decide(step: Step) -> Work | None:
        due = step.changes.models or step.changes.archives
        return step.leased(partial(step.deploy.installer.models, step.changes)) if due else None

    return Step("Install the models", arguments).add(decide)


def _switch(step: Step) -> Work | None:
    step.deploy.fleet.service_secrets(step.name)  # a missing one stops the deploy before it begins
    if problems := switch_refusals(step.changes):  # also in a file without refuse_unfit_host
        raise Unfit(problems)
    due = step.changes.release_is_due or step.changes.firewall_is_due or step.changes.placements_are_due
    return (lambda: switches_of(step.host.state).queue_of(step).switch(step)) if due else None


def _take_out(step: Step) -> Work | None:
    deploy = step.deploy
    snapshot = snapshot_of_leaving(deploy.fleet, deploy.remotes, step.name)
    plan = deploy.plan[step.name]
    runs_replica = is_in_service(snapshot) and any(map(plan.entry_of, snapshot.services))
    problems = [*plan.shortages, *left_out(plan, deploy.plan, deploy.chosen, deploy.fleet.workspace)]
    if runs_replica and problems:
        raise Unfit(problems)

    def take_out() -> None:
        queue = switches_of(step.host.state).queue_of(step)
        queue.advance()  # what replaces it comes up first
        if queue.has_failed:
            raise HostError("the host still serves, since a switch failed", f"To stop it anyway: --limit {step.name}")
        if missing := sorted(plan.successors - queue.switched) if runs_replica else []:
            raise HostError(f"the host still serves, since its successor is not up on {missing[0]}", "Deploy again.")
        deploy.gateways.take_out_heads(step.name, snapshot, snapshot.services)
        with deploy.gateways.following(step.name, snapshot):
            withdraw(deploy.remotes, step.name, snapshot, deploy.plan[step.name].services)

    return take_out if is_in_service(snapshot) else None


def switch_release(**arguments: Unpack[GlobalArguments]) -> Outcome:
    """Move the hosts to their planned releases: a canary first, then batches. One that does not come up goes back."""
    step = Step("Switch the release", arguments)
    _settle_records(step)
    for line in host_diff(step.changes) if step.is_examined and step.host.state.config.DIFF else ():
        step.remote.log(printable(line))
    # pyinfra knows an operation by its line. On a line of its own, the drain would come before the others' installs.
    return switches_of(step.host.state).add(step, lambda: step.add(_switch, if_leaving=_take_out))


def wait_for_services(**arguments: Unpack[GlobalArguments]) -> Outcome:
    """End only when every service answers. Otherwise fail at its deadline, with the end of its log."""
    step = Step("Wait until the services answer", arguments)
    deploy = step.deploy

    def wait() -> None:
        for name in switches_of(step.host.state).ready_to_wait(deploy.plan, step.name):
            serving = [one for one in deploy.changes(name).plan.services if one.name not in deploy.plan[name].withheld]
            wait_until_ready(deploy.remotes, serving)
            traffic.put_back(deploy.remotes, serving)  # an interrupted deploy may have left it out
            deploy.gateways.settle(name)
        for gateway in of_kind(deploy.plan[step.name].services, Gateway):
            step.remote.log(gateway.spec.advice(gateway, deploy.plan[step.name].address))

    return step.add(lambda step: wait, looks=True)


def install_driver(**arguments: Unpack[GlobalArguments]) -> Outcome:
    """Give a host that lacks one a working NVIDIA driver. It reboots only with `driver_reboot`."""

    def decide(step: Step) -> Work | None:
        driver = Driver(step.deploy.fleet, step.remote, step.changes.snapshot)
        step.remote.log(driver.plan.summary)
        return partial(driver.provide, driver.host.settings.driver_reboot) if driver.plan.needs_change else None

    return Step("Install the driver", arguments).add(decide, planned=False)


def remove_everything(**arguments: Unpack[GlobalArguments]) -> Outcome:
    """Stop the services, and delete their units, the prefix's files and the user, if gpufleet added it."""

    def remove(step: Step) -> None:
        step.deploy.gateways.forget(step.name, spared=step.deploy.targets)
        layout = step.changes.snapshot.layout
        if step.deploy.gateways.hosts and step.changes.snapshot.services:
            with suppress(HostError):  # what cannot be drained is removed all the same
                step.remote.run(release.withdraw, STORED_STEP_SECONDS)(layout)
        step.remote.run(release.remove, STOP_SECONDS)(layout)

    def decide(step: Step) -> Work | None:
        snapshot = step.changes.snapshot
        if snapshot.state.refusal:
            raise HostError(*snapshot.state.refusal)
        if snapshot.installed or "installed" in snapshot.errors:
            return step.leased(partial(remove, step))
        step.remote.log(f"nothing of gpufleet's is in {snapshot.layout.prefix}, the prefix for {snapshot.login}")
        return None

    return Step("Remove gpufleet", arguments).add(decide, planned=False)
