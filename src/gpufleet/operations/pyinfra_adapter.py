"""Feeding the rollout. pyinfra runs an operation host by host, so the first to come brings all that are ready."""

import logging
from collections.abc import Callable
from functools import cache

from gevent.lock import Semaphore
from pyinfra.api import State

from gpufleet.agent.core.common import HostError
from gpufleet.operations.operation import Step
from gpufleet.plan.batches import Schedule, waited_for
from gpufleet.plan.model import Plan
from gpufleet.rollout import firewall
from gpufleet.rollout.loop import Rollout
from gpufleet.rollout.moves import Switch
from gpufleet.transport import compat
from gpufleet.transport.remote import on_each

logger = logging.getLogger("pyinfra")


class SwitchQueue:
    """Under --serial and --no-wait hosts arrive one by one, and one whose controller is still to come is put off."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.outcomes: dict[str, HostError | None] = {}
        self.switched: set[str] = set()
        self.put_off: set[str] = set()
        self._steps: dict[str, Step] = {}
        self._before: dict[str, list[compat.Outcome]] = {}
        self._unawaited: list[str] = []
        self._rollout: Rollout | None = None
        self._turn = Semaphore()

    def expect(self, step: Step) -> None:
        """Call it just before the step is added."""
        self._steps[step.name], self._before[step.name] = step, compat.operations_of(step.host)

    @property
    def has_failed(self) -> bool:
        return any(self.outcomes.values())

    def _coming(self) -> set[str]:
        """The hosts that have yet to get as far as their switch."""
        self._before = {
            name: before for name, before in self._before.items() if not all(one.is_complete() for one in before)
        }
        return set(self._before) - compat.failed_hosts(self.state)

    def _take_ready(self) -> dict[str, Step]:
        """Take the steps that can run now off the queue, and return those with work to do."""
        coming = self._coming()
        out = coming | compat.failed_hosts(self.state)
        names = [
            name
            for name, one in self._steps.items()
            if name not in out and not waited_for(one.deploy.plan, name) & coming
        ]
        steps = [self._steps.pop(name) for name in names]
        wanted = [one for one in steps if all(compat.holds_for(one.host, test) for test in one.conditions)]
        return {one.name: one for one in wanted if callable(one.decision())}

    def _rollout_for(self, ready: dict[str, Step]) -> Rollout:
        """Batches and the budget are shares of all hosts that change, also of those that are still to come."""
        if self._rollout is None:
            deploy, failed = next(iter(ready.values())).deploy, compat.failed_hosts(self.state)
            later = [name for name, one in self._steps.items() if name not in failed and one.has_work]
            schedule = Schedule(deploy.plan, [*ready, *later])
            self._rollout = Rollout(schedule, deploy.remotes, lambda line: logger.info(f"    {line}"))
        return self._rollout

    def advance(self) -> None:
        """Switch the hosts that are ready."""
        with self._turn:
            ready = self._take_ready()
            failures = on_each(ready, lambda name: firewall.widen(ready[name].remote, ready[name].changes))[1]
            self.outcomes |= {name: failures.get(name) for name in ready}
            due = {name: one for name, one in ready.items() if name not in failures and one.changes.release_is_due}
            if due:
                rollout = self._rollout_for(due)
                # A canary that restarts nothing would prove nothing.
                order = sorted(
                    (name for name in rollout.schedule.plan if name in due),
                    key=lambda name: not due[name].changes.starts,
                )
                rollout.run({name: Switch(due[name].deploy, name) for name in order})
                self.outcomes |= rollout.outcomes
                self.switched |= set(due)
            for name, failure in on_each(ready, lambda name: self._narrow(ready[name]))[1].items():
                self.outcomes[name] = failure

    def _narrow(self, step: Step) -> None:
        if not self.outcomes[step.name]:
            firewall.narrow(step.remote, step.changes, self.has_failed)

    def take_unreported(self) -> list[tuple[str, HostError]]:
        """The failures of switches that were put off, and whose own operations have ended."""
        failures = [(name, failure) for name in sorted(self.put_off) if (failure := self.outcomes.get(name))]
        self.put_off -= self.outcomes.keys()
        return failures

    def ready_to_wait(self, plan: Plan, name: str) -> list[str]:
        """The hosts that no switch has tried. One whose controller is still to come is put off until that."""
        self.advance()
        self._unawaited.append(name)
        coming = self._coming()
        ready = [host for host in self._unawaited if not waited_for(plan, host) & coming]
        self._unawaited = [host for host in self._unawaited if host not in ready]
        return [host for host in ready if host not in self.switched and not self.outcomes.get(host)]


queue_of: Callable[[State], SwitchQueue] = cache(SwitchQueue)
