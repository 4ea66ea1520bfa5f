"""Feeding the rollout. pyinfra runs an operation host by host, so the first to come brings all that are ready."""

import logging
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial

from gevent.lock import Semaphore
from pyinfra.api import BaseStateCallback, Host, State

from gpufleet.agent.actions.claim import record_placements
from gpufleet.agent.core.common import HostError
from gpufleet.operations.operation import Step
from gpufleet.plan.batches import Schedule, comes_after, waited_for
from gpufleet.plan.model import Plan
from gpufleet.plan.spans import with_partners
from gpufleet.rollout import firewall
from gpufleet.rollout.loop import Rollout
from gpufleet.rollout.moves import Switch
from gpufleet.rollout.snapshots import PATIENT_SECONDS
from gpufleet.transport import compat
from gpufleet.transport.remote import on_each

logger = logging.getLogger("pyinfra")


def _goes_with(plan: Plan, name: str) -> set[str]:
    """The hosts that are switched before it, or along with it."""
    together = with_partners(plan, [name])
    return {*together, *comes_after(plan, name), *(other for one in together for other in waited_for(plan, one))} - {
        name
    }


def _prepare(step: Step) -> None:
    """Where the replicas go is recorded first, so that a deploy that is cut short is finished as it began."""
    changes = step.changes
    if changes.placements_are_due:
        entries = {name: one.to_json() for name, one in changes.plan.placements.items()}
        step.leased(partial(step.remote.run(record_placements, PATIENT_SECONDS), changes.snapshot.layout, entries))()
    firewall.widen(step.remote, changes)


class SwitchQueue:
    """The hosts of one `switch_release` in a deploy's file.

    Under --serial and --no-wait they arrive one by one, and one whose controller is still to come is put off.
    """

    def __init__(self, state: State) -> None:
        self.state = state
        self.outcomes: dict[str, HostError | None] = {}
        self.switched: set[str] = set()
        self._steps: dict[str, Step] = {}
        self._put_off: dict[str, Step] = {}
        self._before: dict[str, list[compat.Outcome]] = {}
        self._rollout: Rollout | None = None
        self._turn = Semaphore()

    def expect(self, step: Step, before: list[compat.Outcome]) -> None:
        """The host has arrived once the operations `before` are complete."""
        self._steps[step.name], self._before[step.name] = step, before

    @property
    def has_failed(self) -> bool:
        return any(self.outcomes.values())

    def coming(self) -> set[str]:
        """The hosts that have yet to get as far as their switch."""
        self._before = {
            name: before for name, before in self._before.items() if not all(one.is_complete() for one in before)
        }
        return set(self._before) - compat.failed_hosts(self.state)

    def switch(self, step: Step) -> None:
        """Switch that host, and all others that are ready. Raise its failure."""
        self.advance()
        if step.name not in self.outcomes:
            self._put_off[step.name] = step
            step.remote.log("the switch is put off until those of the hosts that it needs")
        elif failure := self.outcomes[step.name]:
            raise failure

    def resume(self) -> None:
        """Switch the hosts that were put off and need wait no longer. Their own operations have ended."""
        if self._put_off:
            self.advance()
        for name in self._put_off.keys() - self._steps.keys():
            step = self._put_off.pop(name)
            if failure := self.outcomes.get(name):
                step.report(failure)

    def _take_ready(self) -> dict[str, Step]:
        """Take the steps that can run now off the queue, and return those with work to do."""
        coming = self.coming()
        out = coming | compat.failed_hosts(self.state)
        names = [
            name
            for name, one in self._steps.items()
            if name not in out and not _goes_with(one.deploy.plan, name) & coming
        ]
        steps = [self._steps.pop(name) for name in names]
        # One that has passed with nothing to do stays so, whatever its later operations change.
        steps = [one for one in steps if one.name in self._put_off or not one.is_over]
        wanted = [one for one in steps if all(compat.holds_for(one.host, test) for test in one.conditions)]
        return {one.name: one for one in wanted if callable(one.decision())}

    def _rollout_for(self, ready: dict[str, Step]) -> Rollout:
        """Batches and the budget are shares of all hosts that change, also of those that are still to come."""
        if self._rollout is None:
            deploy, failed = next(iter(ready.values())).deploy, compat.failed_hosts(self.state)
            later = [name for name, one in self._steps.items() if name not in failed and one.has_work]
            schedule = Schedule(deploy.plan, [*ready, *later])
            self._rollout = Rollout(schedule, deploy.remotes, lambda line: logger.info(f"    {line}"), deploy.gateways)
        return self._rollout

    def advance(self) -> None:
        """Switch the hosts that are ready."""
        with self._turn:
            ready = self._take_ready()
            self.outcomes |= dict.fromkeys(ready, HostError("the rollout was cut short", "Run the deploy again."))
            outcomes: dict[str, HostError | None] = dict.fromkeys(ready)
            outcomes |= on_each(ready, lambda name: _prepare(ready[name]))[1]
            if due := {name: one for name, one in ready.items() if not outcomes[name] and one.changes.release_is_due}:
                outcomes |= self._roll(due)
            failed = any((self.outcomes | outcomes).values())
            well = [name for name in ready if not outcomes[name]]
            outcomes |= on_each(well, lambda name: firewall.narrow(ready[name].remote, ready[name].changes, failed))[1]
            self.outcomes |= outcomes

    def _roll(self, due: dict[str, Step]) -> dict[str, HostError | None]:
        rollout = self._rollout_for(due)
        names = [name for name in rollout.schedule.plan if name in due]
        names.sort(key=lambda name: not due[name].changes.starts)  # a canary that restarts nothing would prove nothing
        rollout.run({name: Switch(due[name].deploy, name) for name in names})
        self.switched |= set(names)
        return {name: rollout.outcomes[name] for name in names}


class Switches:
    """All queues of one pyinfra run."""

    def __init__(self, state: State) -> None:
        self.queues: dict[str, SwitchQueue] = defaultdict(lambda: SwitchQueue(state))
        self._of_host: dict[str, dict[compat.Outcome, SwitchQueue]] = defaultdict(dict)
        self._queue_of: dict[Step, SwitchQueue] = {}
        self._unawaited: list[str] = []
        state.add_callback_handler(_Resume())

    def add(self, step: Step, add_operation: Callable[[], compat.Outcome]) -> compat.Outcome:
        """Add a host's switch to the deploy, and to the queue of its place there."""
        before = compat.operations_of(step.host)
        step.context.planned -= self._of_host[step.name].keys()  # so that a second switch sees the first
        outcome = add_operation()
        if step not in self._queue_of:
            self._queue_of[step] = self._of_host[step.name][outcome] = self.queues[compat.place_of(outcome)]
            if step.is_target:
                self._queue_of[step].expect(step, before)
        return outcome

    def queue_of(self, step: Step) -> SwitchQueue:
        if step not in self._queue_of:  # within another operation, it runs as it is added
            self._queue_of[step] = self.queues["nested"]
            if step.is_target:
                self._queue_of[step].expect(step, [])
        return self._queue_of[step]

    def resume(self) -> None:
        for queue in list(self.queues.values()):
            queue.resume()

    def ready_to_wait(self, plan: Plan, name: str) -> list[str]:
        """The hosts that no switch has tried. One whose controller is still to come is put off until that."""
        self.resume()
        self._unawaited.append(name)
        passed = [queue for outcome, queue in self._of_host[name].items() if outcome.is_complete()]
        coming = {host for queue in passed for host in queue.coming()}
        ready = [host for host in self._unawaited if not _goes_with(plan, host) & coming]
        self._unawaited = [host for host in self._unawaited if host not in ready]
        return [host for host in ready if not any(host in one.switched or one.outcomes.get(host) for one in passed)]


class _Resume(BaseStateCallback):
    """A controller's host may pass its switch with nothing to do, or never get there."""

    @staticmethod
    def operation_host_success(state: State, host: Host, op_hash: str, retry_count: int = 0) -> None:
        switches_of(state).resume()

    @staticmethod
    def operation_host_error(
        state: State, host: Host, op_hash: str, retry_count: int = 0, max_retries: int = 0
    ) -> None:
        if compat.ends_host(host, op_hash):
            compat.set_failed(host, True)
        switches_of(state).resume()


switches_of: Callable[[State], Switches] = cache(Switches)
