"""The pyinfra operations. Each decides from the host's one snapshot whether there is anything to do."""

import logging
from functools import cache, partial
from typing import Any

from pyinfra.api import Host
from pyinfra.context import ctx_host

from gpufleet.agent.actions import firewall, repair
from gpufleet.agent.actions import release as agent_release
from gpufleet.agent.core.common import HostError
from gpufleet.operations.deploy_context import Rollout, current_rollout
from gpufleet.operations.guard import usage_errors_exit
from gpufleet.operations.operation import Work, change, count_as_failed, current_target, observe, refuse
from gpufleet.operations.pyinfra_adapter import STOP_SECONDS, Switching
from gpufleet.plan.changes import Changes
from gpufleet.rollout.driver import Driver
from gpufleet.rollout.install import release_without_services
from gpufleet.rollout.maintenance import is_in_service, withdraw
from gpufleet.rollout.readiness import wait_until_ready
from gpufleet.rollout.snapshots import PATIENT_SECONDS
from gpufleet.snapshot.records import Firewall
from gpufleet.transport import leases
from gpufleet.transport.remote import Remote
from gpufleet.transport.snapshots import snapshot_of

logger = logging.getLogger("pyinfra")

_switching = cache(Switching)


def _locked(remote: Remote, changes: Changes, work: Work) -> Work:
    def lock_and_work() -> None:
        leases.hold(remote, changes.snapshot)
        work()

    return lock_and_work


def _settle_records(remote: Remote, changes: Changes) -> None:
    """Before whichever step comes first. Taking the lock records the prefix's owner."""
    if changes.records_are_due and not changes.is_settled:
        changes.is_settled = True
        fix = partial(remote.run(repair.fix, PATIENT_SECONDS), layout=changes.snapshot.layout)
        change(name="Fix the records", work=_locked(remote, changes, fix))


def refuse_unfit_host(*, stack_only: bool = False) -> None:
    """Fail a host that cannot take its plan, before anything on it changes."""
    if target := current_target():
        rollout, remote, changes = target
        with usage_errors_exit():
            if not changes.bundle and (changes.stack_is_due or changes.models):
                rollout.fleet.download_env(changes.plan.host)
            if stack_only:
                problems = [*changes.stack_refusals(), *changes.missing_packages()]
            else:
                rollout.fleet.service_secrets(remote.host.name)
                missing_dependencies = changes.missing_dependencies(rollout.plan, rollout.targets)
                problems = [*changes.refusals(), *changes.missing_inputs(), *missing_dependencies]
        for note in (note for note in changes.notes if note.fix):
            remote.host.log_styled(str(HostError(note.message, note.fix)), fg="yellow", log_func=logger.warning)
        refuse(remote.host, problems)


def install_stack() -> None:
    """Build the host's stack in a folder of its own, or restore what was changed in it."""
    if target := current_target():
        rollout, remote, changes = target
        _settle_records(remote, changes)

        install = partial(rollout.installer.stacks, changes)
        change(name="Install the stack", work=_locked(remote, changes, install) if changes.stack_is_due else None)


def publish_stack() -> None:
    """Make the stack current on a host without services. Services move to a new stack only by `switch_release`."""
    if target := current_target():
        rollout, remote, changes = target
        due = release_without_services(changes)

        def switch() -> None:
            assert due
            remote.run(agent_release.switch, STOP_SECONDS)(changes.snapshot.layout, due, {}, {}, [], rollout.began)

        change(name="Make the stack current", work=_locked(remote, changes, switch) if due else None)


def install_models() -> None:
    """Put the services' models and archives in place."""
    if target := current_target():
        rollout, remote, changes = target
        due = bool(changes.models or changes.archives)
        change(
            name="Install the models",
            work=_locked(remote, changes, partial(rollout.installer.models, changes)) if due else None,
        )


def _set_firewall(remote: Remote, changes: Changes, wall: Firewall | None) -> Work:
    def load() -> None:
        remote.run(firewall.apply, PATIENT_SECONDS)(
            layout=changes.snapshot.layout, wanted=wall.to_json() if wall else None
        )

    return _locked(remote, changes, load)


def _narrow_firewall(rollout: Rollout, remote: Remote, changes: Changes) -> Work:
    def narrow() -> None:
        if _switching(rollout).has_failed:
            remote.host.log("its firewall keeps the old peers and ports too, since a switch failed")
        else:
            _set_firewall(remote, changes, changes.plan.firewall)()

    return narrow


def _switch(rollout: Rollout, remote: Remote, changes: Changes) -> Work | None:
    switching, name = _switching(rollout), remote.host.name
    with usage_errors_exit():
        rollout.fleet.service_secrets(name)
    switching.expect(name, changes.release_is_due)

    def switch() -> None:
        switching.advance()
        if name not in switching.rolling.outcomes:
            remote.host.log("its switch is put off until its controller's")
        elif failure := switching.rolling.outcomes[name]:
            raise failure

    return switch if changes.release_is_due else None


def _take_out(rollout: Rollout, host: Host) -> Work | None:
    remote = rollout.remotes[host.name]
    try:
        snapshot = snapshot_of(rollout.fleet, remote, PATIENT_SECONDS, rollout.remotes)
        if snapshot.state.refusal:
            raise HostError(*snapshot.state.refusal)
        if error := snapshot.errors.get("services"):
            raise HostError(f"its services could not be read: {error}")
    except HostError as failure:
        refuse(host, [HostError(f"it is in maintenance, and may still serve: {failure.message}", failure.fix)])
        return None

    def take_out() -> None:
        _switching(rollout).advance()  # what replaces it comes up first
        if _switching(rollout).has_failed:
            raise HostError("it still serves, since a switch failed", f"To stop it anyway: --limit {host.name}")
        withdraw(remote, snapshot)

    return take_out if is_in_service(snapshot) else None


def switch_release() -> None:
    """Move the hosts to their planned releases: a canary first, then batches. One that does not come up goes back."""
    host, rollout = ctx_host.get(), current_rollout()
    arguments: dict[str, Any] = {}
    if target := current_target():
        _, remote, changes = target
        _settle_records(remote, changes)
        if changes.interim_firewall != changes.snapshot.firewall or changes.snapshot.state.damaged("firewall"):
            change(name="Set the firewall", work=_set_firewall(remote, changes, changes.interim_firewall))
        work = _switch(*target)
    elif rollout.fleet.hosts[host.name].leaving:
        work = _take_out(rollout, host)
        arguments["_if"] = []  # the guard turns off all its other operations
    else:
        return
    # pyinfra knows an operation by its line. On a line of its own, the drain would come before the others' installs.
    change(name="Switch the release", work=work, **arguments)
    if target and target[2].interim_firewall != target[2].plan.firewall:
        change(name="Take the old peers and ports out of the firewall", work=_narrow_firewall(*target))


def wait_for_services() -> None:
    """End only when every service answers. Otherwise fail at its deadline, with the end of its log."""
    if target := current_target():
        rollout, remote, _ = target
        switching = _switching(rollout)

        def wait() -> None:
            untried = switching.ready_to_wait(remote.host.name)
            for name, failure in switching.rolling.outcomes.items():  # of switches that were put off
                if failure and rollout.remotes[name].host not in rollout.state.failed_hosts:
                    count_as_failed(rollout.remotes[name].host, failure)
            for name in untried:
                wait_until_ready(rollout.remotes[name], rollout.plan[name].services)

        observe(name="Wait until the services answer", work=wait)


def install_driver() -> None:
    """Give a host that lacks one a working NVIDIA driver. It reboots only with `driver_reboot`."""
    if target := current_target():
        rollout, remote, changes = target
        try:
            driver = Driver(rollout.fleet, remote, changes.snapshot)
        except HostError as failure:
            refuse(remote.host, [failure])
            return
        remote.host.log(driver.plan.summary)
        may_reboot = changes.plan.host.settings.driver_reboot
        change(
            name="Install the driver", work=partial(driver.provide, may_reboot) if driver.plan.needs_change else None
        )


def remove_everything() -> None:
    """Stop the services, and delete their units, the prefix's files and the user, if gpufleet added it."""
    if target := current_target():
        _, remote, changes = target
        snapshot = changes.snapshot
        if snapshot.state.refusal:
            refuse(remote.host, [HostError(*snapshot.state.refusal)])
            return
        due = snapshot.installed or "installed" in snapshot.errors
        if not due:
            remote.host.log(f"nothing of gpufleet's is in {snapshot.layout.prefix}, the prefix for {snapshot.login}")
        change(
            name="Remove gpufleet",
            work=_locked(
                remote, changes, lambda: remote.run(agent_release.remove, STOP_SECONDS)(layout=snapshot.layout)
            )
            if due
            else None,
        )
