"""Running a rollout for a command."""

import sys
from collections.abc import Mapping

from gpufleet.agent.core.common import HostError
from gpufleet.cli.context import Context
from gpufleet.plan.batches import Schedule
from gpufleet.plan.model import Plan
from gpufleet.rollout.gateways import Gateways
from gpufleet.rollout.loop import Rollout
from gpufleet.rollout.moves import Move, Restart


def restarts(context: Context, plan: Plan, due: Mapping[str, list[str]]) -> dict[str, Move]:
    """Of those services, by host. One that spans hosts restarts on all of them that answer and have it."""
    names: dict[str, set[str]] = {host: set(own) for host, own in due.items()}
    for host, own in due.items():
        for member in (member for one in plan[host].services if one.name in own for member in one.members):
            if (snapshot := plan[member.host].snapshot) and member.name in snapshot.services:
                names.setdefault(member.host, set()).add(member.name)
    return {host: Restart(context.remotes[host], plan[host], names[host]) for host in plan if host in names}


def roll(context: Context, plan: Plan, moves: Mapping[str, Move], one_change: bool = True) -> dict[str, HostError]:
    """Return the failures, by host."""
    schedule = Schedule(plan, list(moves), one_change)
    gateways = Gateways(context.fleet, plan, context.remotes)
    rollout = Rollout(schedule, context.remotes, lambda line: print(line, file=sys.stderr, flush=True), gateways)
    rollout.run(moves)
    return rollout.failures
