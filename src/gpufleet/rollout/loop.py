"""The one loop by which deploy, rollback, restart and repair move services."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial

from gpufleet.agent.core.common import HostError
from gpufleet.fleet.ranges import host_ranges
from gpufleet.plan.batches import Schedule
from gpufleet.rollout import readiness, traffic
from gpufleet.rollout.gateways import Gateways
from gpufleet.rollout.moves import Move
from gpufleet.rollout.partners import Partners
from gpufleet.transport.remote import Remote, on_each


class Rollout:
    """`remotes` has every host, since a service's trials may name any."""

    def __init__(
        self,
        schedule: Schedule,
        remotes: Mapping[str, Remote],
        announce: Callable[[str], None],
        gateways: Gateways | None = None,
    ) -> None:
        self.schedule, self.remotes, self.announce, self.gateways = schedule, remotes, announce, gateways
        self.outcomes: dict[str, HostError | None] = {}

    @property
    def failures(self) -> dict[str, HostError]:
        return {name: failure for name, failure in self.outcomes.items() if failure}

    def run(self, moves: Mapping[str, Move]) -> None:
        """Move those hosts, a batch at a time. Further hosts may follow, under the same canary and budget."""
        # All before the first switch, or a second deploy could take down the hosts that cover for this one's.
        taken = on_each(moves, lambda name: moves[name].lease())[1]

        def move(name: str, covered: list[str], partners: Partners) -> None:
            with partners.moving(name):
                if name in taken:
                    raise taken[name]
                moves[name].require({one for one in [*self.outcomes, *moves] if not self.outcomes.get(one)})
                self._move(name, moves[name], covered, partners)

        for role, batch in self.schedule.batches(list(moves)):
            if len(moves) > 1:
                self.announce(f"Switching {host_ranges(batch)} ({role})")
            covered, partners = self.schedule.covered(batch), Partners(self.schedule.plan, batch)
            failures = on_each(batch, partial(move, covered=covered, partners=partners))[1]
            self.schedule.record(batch, failures)
            self.outcomes |= {name: failures.get(name) for name in batch}
        passed_over = HostError(f"the host was not switched: {self.schedule.halted}", "Fix that, and run it again.")
        self.outcomes |= {name: passed_over for name in moves if name not in self.outcomes}

    def _move(self, name: str, move: Move, covered: list[str], partners: Partners) -> None:
        move.preflight(self.remotes)
        partners.meet(name)
        if self.gateways:
            self.gateways.take_out_heads(name, move.snapshot, move.stopping)
        spanning = [one.name for one in move.running if one.members]
        with self.gateways.following(name, move.snapshot, spanning) if self.gateways else nullcontext():
            self._activate(name, move, covered, partners)

    def _activate(self, name: str, move: Move, covered: list[str], partners: Partners) -> None:
        try:
            traffic.take_out(self.remotes, move.running, covered)
            traffic.drain(self.remotes, move.running, covered)
            partners.meet(name)
            move.activate(covered)  # the host drains and verifies too, and goes back by itself
            try:
                readiness.verify_from_other_hosts(self.remotes, move.verified)
                partners.meet(name, partial(move.partner_gave_up, self.remotes))
            except HostError as failure:
                partners.fail(name)  # before it goes back, which it can only do with them
                raise move.undo(failure, covered) from None
        except HostError:
            with suppress(HostError):  # the first failure is the one to report
                traffic.put_back(self.remotes, move.services)
            raise
        traffic.put_back(self.remotes, move.services)
