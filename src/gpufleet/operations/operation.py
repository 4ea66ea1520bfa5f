"""Running gpufleet's steps as pyinfra operations."""

import logging
from collections.abc import Callable, Generator
from typing import Any

from pyinfra.api import Host, State, operation
from pyinfra.api.command import PyinfraCommand
from pyinfra.api.exceptions import PyinfraError
from pyinfra.context import ctx_host, ctx_state

from gpufleet.agent.core.common import HostError
from gpufleet.errors import PlanProblem
from gpufleet.operations.deploy_context import Rollout, current_rollout
from gpufleet.operations.guard import usage_errors_exit
from gpufleet.plan.changes import Changes
from gpufleet.text import printable
from gpufleet.transport.remote import Remote

logger = logging.getLogger("pyinfra")

Work = Callable[[], None]


def count_as_failed(host: Host, failure: HostError) -> None:
    for line in printable(str(failure)).splitlines():
        host.log_styled(line, fg="red", log_func=logger.error)
    # Under --no-wait pyinfra would forget it, and exit 0.
    host.state.failed_hosts.add(host)


class _Work(PyinfraCommand):
    """Unlike pyinfra's FunctionCommand, it shows a HostError without a traceback."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self.work = work

    def execute(self, state: State, host: Host, connector_arguments: Any) -> bool:
        try:
            with usage_errors_exit():
                self.work()
        except HostError as failure:
            count_as_failed(host, failure)
            return False
        host.state.failed_hosts.discard(host)  # after --retry
        return True


@operation()
def change(work: Work | None) -> Generator[PyinfraCommand, None, None]:
    if work:
        yield _Work(work)


@operation()
def observe(work: Work) -> Generator[PyinfraCommand, None, None]:
    """Runs at every deploy, and counts as a change only if it fails."""
    if ctx_state.get().is_executing:
        try:
            work()
        except HostError as failure:
            yield _Work(_raising(failure))


def _raising(failure: HostError) -> Work:
    def work() -> None:
        raise failure

    return work


def current_target() -> tuple[Rollout, Remote, Changes] | None:
    """None for a host that is left alone, or that has failed."""
    host = ctx_host.get()
    rollout = current_rollout()
    if host.name not in rollout.targets or host in rollout.state.failed_hosts:
        return None
    if host.name in rollout.failures:
        refuse(host, [rollout.failures[host.name]])
        return None
    return rollout, rollout.remotes[host.name], rollout.changes(host.name)


def refuse(host: Host, failures: list[HostError] | list[PlanProblem]) -> None:
    for failure in failures:
        count_as_failed(host, HostError(failure.message, failure.fix))
    if failures:
        try:
            host.state.fail_hosts({host})
        except PyinfraError as error:  # pyinfra would show it as a fault in this file
            logger.error(f"--> Nothing was deployed. {error}")
            raise SystemExit(1) from None
