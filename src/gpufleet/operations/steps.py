"""The pyinfra operations. Each decides from the host's one snapshot whether there is anything to do."""

import logging
from collections.abc import Callable, Generator
from typing import Any

from pyinfra.api import Host, State, operation
from pyinfra.api.command import PyinfraCommand
from pyinfra.api.exceptions import PyinfraError
from pyinfra.context import ctx_host, ctx_state

from gpufleet.agent.common import Failure
from gpufleet.operations.guard import usage_errors_exit
from gpufleet.operations.rollout import Rollout, current_rollout
from gpufleet.operations.transfer import send_models, send_packages
from gpufleet.operations.waiting import preflight, wait_until_ready
from gpufleet.operations.wheels import BUILD_SECONDS
from gpufleet.plan.changes import Changes
from gpufleet.plan.release import make_release
from gpufleet.probe.remote import Remote

logger = logging.getLogger("pyinfra")

SWITCH_SECONDS = 900


def _succeeds(host: Host, work: Callable[[], None]) -> bool:
    try:
        work()
    except Failure as failure:
        for line in str(failure).splitlines():
            host.log_styled(line, fg="red", log_func=logger.error)
        return False
    return True


class _Work(PyinfraCommand):
    """Unlike pyinfra's FunctionCommand, it shows a Failure without a traceback."""

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__()
        self.work = work

    def execute(self, state: State, host: Host, connector_arguments: Any) -> bool:
        return _succeeds(host, self.work)


@operation()
def _change(due: bool, work: Callable[[], None]) -> Generator[PyinfraCommand, None, None]:
    if due:
        yield _Work(work)


@operation()
def _observe(work: Callable[[], None]) -> Generator[PyinfraCommand, None, None]:
    """Runs at every deploy, and counts as a change only if it fails."""
    if ctx_state.get().is_executing:
        try:
            work()
        except Failure as failure:
            yield _Work(_raising(failure))


def _raising(failure: Failure) -> Callable[[], None]:
    def work() -> None:
        raise failure

    return work


def _target() -> tuple[Rollout, Remote, Changes] | None:
    """None for a host that is left alone, or that has failed."""
    host = ctx_host.get()
    rollout = current_rollout()
    if host.name not in rollout.targets or host in rollout.state.failed_hosts:
        return None
    if host.name in rollout.failures:
        _refuse(host, [rollout.failures[host.name]])
        return None
    return rollout, rollout.remotes[host.name], rollout.changes(host.name)


def _refuse(host: Host, failures: list[Failure]) -> None:
    for failure in failures:
        _succeeds(host, _raising(failure))
    if failures:
        try:
            host.state.fail_hosts({host})
        except PyinfraError as error:  # pyinfra would show it as a fault in this file
            logger.error(f"--> Nothing was deployed. {error}")
            raise SystemExit(1) from None


def refuse_unfit_host(*, stack_only: bool = False) -> None:
    """Fail a host that cannot take its plan, before anything on it changes."""
    if target := _target():
        rollout, remote, changes = target
        with usage_errors_exit():
            if not changes.bundle and (changes.stack_is_due or changes.models):
                rollout.fleet.download_env(changes.plan.host)
            if stack_only:
                problems = [*changes.stack_refusals(), *changes.missing_packages()]
            else:
                rollout.fleet.service_secrets(remote.host.name)
                stranded = changes.stranded(rollout.plan, rollout.targets)
                problems = [*changes.refusals(), *changes.missing_inputs(), *stranded]
        for note in (note for note in changes.plan.notes if note.fix):
            remote.host.log_styled(str(Failure(note.message, note.fix)), fg="yellow", log_func=logger.warning)
        _refuse(remote.host, [Failure(problem.message, problem.fix) for problem in problems])


def install_stack() -> None:
    """Build the host's stack in a folder of its own, or restore what was changed in it."""
    if target := _target():
        rollout, remote, changes = target

        def install() -> None:
            send_packages(rollout.fleet, remote, changes)
            with rollout.wheels.shared(remote, changes):
                remote.do("stack.install", BUILD_SECONDS, layout=changes.snapshot.layout, stack=changes.stack.to_json())

        _change(name="Install the stack", due=changes.stack_is_due, work=install)


def publish_stack() -> None:
    """Make the stack current on a host without services. Services move to a new stack only by `switch_release`."""
    if target := _target():
        _, remote, changes = target
        snapshot = changes.snapshot
        release = make_release(changes.plan, [], "")
        due = not snapshot.services and not (snapshot.release and snapshot.release.id == release["id"])

        def switch() -> None:
            remote.do("release.switch", SWITCH_SECONDS, layout=snapshot.layout, release=release, secrets={})

        _change(name="Make the stack current", due=due, work=switch)


def install_models() -> None:
    """Put the services' models and archives in place."""
    if target := _target():
        rollout, remote, changes = target
        due = bool(changes.models or changes.archives)
        _change(name="Install the models", due=due, work=lambda: send_models(rollout.fleet, remote, changes))


def switch_release() -> None:
    """Make the planned release current, and start, restart or remove the services that differ."""
    if target := _target():
        rollout, remote, changes = target
        name = remote.host.name
        with usage_errors_exit():
            secrets = rollout.fleet.service_secrets(name)
        if changes.release_is_due:
            rollout.unswitched.add(name)

        def switch() -> None:
            preflight(remote, [service for service in changes.plan.services if service.name in changes.starts])
            layout, release = changes.snapshot.layout, rollout.release_for(name)
            remote.do("release.switch", SWITCH_SECONDS, layout=layout, release=release, secrets=secrets)
            rollout.unswitched.discard(name)

        _change(name="Switch the release", due=changes.release_is_due, work=switch)


def wait_for_services() -> None:
    """End only when every service answers. Otherwise fail at its deadline, with the end of its log."""
    if target := _target():
        rollout, remote, _ = target

        def wait() -> None:
            for name in rollout.ready_to_wait(remote.host.name):
                wait_until_ready(rollout.remotes[name], rollout.plan[name].services)

        _observe(name="Wait until the services answer", work=wait)


def remove_everything() -> None:
    """Stop the services, and delete their units, the prefix's files and the user, if gpufleet added it."""
    if target := _target():
        _, remote, changes = target
        snapshot = changes.snapshot
        due = snapshot.installed or "installed" in snapshot.errors
        if not due:
            remote.host.log(f"nothing of gpufleet's is in {snapshot.layout.prefix}, the prefix for {snapshot.login}")
        _change(
            name="Remove gpufleet",
            due=due,
            work=lambda: remote.do("release.remove", SWITCH_SECONDS, layout=snapshot.layout),
        )
