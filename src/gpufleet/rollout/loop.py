"""Changing hosts a few at a time."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from gpufleet.agent.actions import release
from gpufleet.agent.core.common import HostError
from gpufleet.agent.core.layout import Layout
from gpufleet.fleet.ranges import host_ranges
from gpufleet.plan.batches import Schedule
from gpufleet.plan.model import Plan
from gpufleet.rollout.readiness import diagnosed_failure
from gpufleet.transport import leases
from gpufleet.transport.remote import Remote, on_each
from gpufleet.transport.reply import StepFailed

logger = logging.getLogger("pyinfra")

LOG_SECONDS = 60


@contextmanager
def diagnosed(remote: Remote, layout: Layout) -> Iterator[None]:
    """Around a switch of the agent. If it fails, add the causes that the services' logs show."""
    try:
        yield
    except StepFailed as failure:
        raise diagnosed_failure(failure.reason, remote.call(release.failed_logs, LOG_SECONDS)(layout)) from None


class Rolling:
    """`work(name, covered)` changes one host. `covered` has the pools that other hosts keep serving meanwhile."""

    def __init__(self, plan: Plan, remotes: Mapping[str, Remote], names: list[str], work: Callable[..., None]) -> None:
        self.schedule, self.remotes, self.work = Schedule(plan, names), remotes, work
        self.outcomes: dict[str, HostError | None] = {}

    def _lock(self, name: str) -> None:
        snapshot = self.schedule.plan[name].snapshot
        assert snapshot
        leases.hold(self.remotes[name], snapshot)

    def run(self, names: list[str]) -> None:
        # All before the first switch, or a second deploy could take down the hosts that cover for this one's.
        unlocked = on_each(names, self._lock)[1]

        def work(name: str, covered: list[str]) -> None:
            if name in unlocked:
                raise unlocked[name]
            self.work(name, covered)

        for role, batch in self.schedule.batches(names):
            if len(names) > 1:
                logger.info(f"    Switching {host_ranges(batch)} ({role})")
            failures = on_each(batch, partial(work, covered=self.schedule.covered(batch)))[1]
            self.schedule.record(batch, failures)
            self.outcomes |= {name: failures.get(name) for name in batch}
        passed_over = HostError(f"it was not switched: {self.schedule.halted}", "Fix that, and run it again.")
        self.outcomes |= {name: passed_over for name in names if name not in self.outcomes}
