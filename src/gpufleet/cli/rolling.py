"""Running a rollout for a command."""

import sys
from collections.abc import Mapping

from gpufleet.agent.core.common import HostError
from gpufleet.cli.context import Context
from gpufleet.plan.batches import Schedule
from gpufleet.plan.model import Plan
from gpufleet.rollout.loop import Rollout
from gpufleet.rollout.moves import Move


def roll(context: Context, plan: Plan, moves: Mapping[str, Move], one_change: bool = True) -> dict[str, HostError]:
    """Return the failures, by host."""
    schedule = Schedule(plan, list(moves), one_change)
    rollout = Rollout(schedule, context.remotes, lambda line: print(line, file=sys.stderr, flush=True))
    rollout.run(moves)
    return rollout.failures
