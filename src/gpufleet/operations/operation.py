"""Running a step as a pyinfra operation."""

import logging
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import cache, partial
from typing import Any

from pyinfra.api import Host, operation

from gpufleet.agent.core.common import HostError
from gpufleet.errors import UsageError
from gpufleet.operations.deploy_context import context_for
from gpufleet.operations.guard import usage_errors_exit
from gpufleet.plan.changes import Changes
from gpufleet.text import printable
from gpufleet.transport import compat, leases
from gpufleet.transport.remote import Remote

logger = logging.getLogger("pyinfra")

Work = Callable[[], None]
Decide = Callable[["Step"], Work | None]


def warn(host: Host, text: str) -> None:
    for line in printable(text).splitlines():
        host.log_styled(line, fg="yellow", log_func=logger.warning)


class Step:
    """One of gpufleet's steps on the current host, with pyinfra's global arguments."""

    def __init__(self, title: str, arguments: Mapping[str, Any]) -> None:
        self.host = compat.current_host()
        if arguments.get("_run_once"):
            with usage_errors_exit():
                raise UsageError("gpufleet's steps take no _run_once\n  fix: Choose a host with --limit, or with _if.")
        given = compat.given_arguments(self.host, arguments)
        self.name, self.context = self.host.name, context_for(self.host, given)
        self.deploy = self.context.deploy
        self.is_target = self.name in self.deploy.targets
        with usage_errors_exit():
            self.remote = Remote(self.host, **given)
        # The guard turns off the operations of a host in maintenance, which is there to be drained.
        effective = compat.effective_arguments(self.host, given if self.is_target else {"_if": [], **given})
        conditions = effective["_if"] if isinstance(effective["_if"], list) else filter(None, [effective["_if"]])
        # Asked once, since the first host to switch asks for all.
        self.conditions: list[Callable[[], bool]] = [cache(one) for one in conditions]
        self.ignores_errors: bool = effective["_ignore_errors"]
        self.arguments = {"name": title, **arguments, "_if": self.conditions}
        self._outcome: compat.Outcome | None = None

    @property
    def is_examined(self) -> bool:
        """The host is to be changed, has a snapshot, and has not failed."""
        return self.is_target and self.deploy.plan[self.name].snapshot is not None and not compat.has_failed(self.host)

    @property
    def changes(self) -> Changes:
        return self.deploy.changes(self.name)

    @property
    def has_work(self) -> bool:
        """As far as is known yet."""
        return callable(self._decision)

    @property
    def is_over(self) -> bool:
        return bool(self._outcome and self._outcome.is_complete())

    def leased(self, work: Work) -> Work:
        """That work, under the host's lease."""
        snapshot = self.changes.snapshot

        def lease_and_work() -> None:
            leases.hold(self.remote, snapshot)
            work()

        return lease_and_work

    def add(
        self, decide: Decide, if_leaving: Decide | None = None, planned: bool = True, looks: bool = False
    ) -> compat.Outcome:
        """Add the operation. `decide` gives its work, or raises HostError to refuse the host.

        `if_leaving` does so for a host in maintenance. Unless the step is `planned`, later steps examine the host
        again. Work that only `looks` is no change unless it fails.
        """
        is_leaving = self.deploy.fleet.hosts[self.name].leaving
        self._decide, self._looks = decide if self.is_target else if_leaving if is_leaving else None, looks
        self._decision, self._basis = self._decided(), self.deploy.examinations[self.name]
        if isinstance(self._decision, HostError):
            self._refuse_early(self._decision)
        outcome = self._outcome = _operation(step=self, **self.arguments)
        if planned:
            self.context.planned.add(outcome)
        return outcome

    def _decided(self) -> Work | HostError | None:
        try:
            with usage_errors_exit():
                return self._decide(self) if self._decide and not compat.has_failed(self.host) else None
        except HostError as failure:
            return failure

    def _refuse_early(self, failure: HostError) -> None:
        """Before any host is changed, unless the step may not run, or what comes before it may yet put that right."""
        if self.conditions or self.ignores_errors or (self.is_target and self.context.other_operations(self.name)):
            if str(failure) not in self.context.doubts[self.name]:
                self.context.doubts[self.name].add(str(failure))
                warn(self.host, f"as the host is now, it would be refused. It is judged in its turn:\n{failure}")
            return
        self.report(failure)
        self._decision = None
        if reason := compat.drop_host(self.host):
            logger.error(f"--> Nothing was deployed. {reason}")
            raise SystemExit(1)

    def decision(self) -> Work | HostError | None:
        """What there is to do, as the operations before this one have left the host."""
        if self.is_target and compat.is_executing(self.host.state):
            self.context.remotes[self.name] = self.remote  # with the step's _env and the like
            self.context.catch_up(self.name)
        if self._basis != self.deploy.examinations[self.name]:
            self._decision, self._basis = self._decided(), self.deploy.examinations[self.name]
        return self._decision

    def report(self, failure: HostError) -> None:
        for line in printable(str(failure)).splitlines():
            self.host.log_styled(line, fg="red", log_func=logger.error)
        compat.set_failed(self.host, not self.ignores_errors)

    def commands(self) -> Iterator[compat.Call]:
        decision = self.decision()
        if self._looks and callable(decision):
            decision = _attempt(decision) if compat.is_executing(self.host.state) else None
        if decision:
            yield compat.Call(partial(self._execute, decision))

    def _execute(self, decision: Work | HostError) -> bool:
        """pyinfra takes False for a failure, and would show an exception with its traceback."""
        failure = decision if isinstance(decision, HostError) else _attempt(decision)
        if failure:
            self.report(failure)
        else:
            compat.set_failed(self.host, False)  # after --retry
        return not failure


def _attempt(work: Work) -> HostError | None:
    try:
        with usage_errors_exit():
            work()
    except HostError as failure:
        return failure
    return None


@operation()
def _operation(step: Step) -> Generator[compat.Call, None, None]:
    yield from step.commands()
