"""restart."""

from gpufleet.agent.core.common import HostError
from gpufleet.cli.context import Context, report
from gpufleet.cli.installed import installed
from gpufleet.cli.rolling import roll
from gpufleet.rollout.maintenance import is_in_service
from gpufleet.rollout.moves import Restart


def restart(inventory: str, limit: str | None, service: str | None) -> int:
    context = Context(inventory, limit)
    plan, found, failures = installed(context, service)
    moves = {}
    for name, services in found.items():
        move = Restart(context.remotes[name], plan[name], [one.name for one in services])
        if move.snapshot.quarantined and not is_in_service(move.snapshot):
            failures[name] = HostError("the host has not passed its onboarding", f"invoke onboard {name}")
        else:
            moves[name] = move
    return report(failures | roll(context, plan, moves))
