"""When replicas move: the new ones come up before the old ones stop."""

from collections.abc import Mapping

from gpufleet.errors import PlanProblem
from gpufleet.plan.model import REPLICAS, HostPlan, Plan, Spread


def _awaits_replica(host: HostPlan, spread: Spread) -> bool:
    """It is given one that has never come up there."""
    name, snapshot = host.host.name, host.snapshot
    if not snapshot or name not in spread.installed or not spread.names_on[name]:
        return False
    is_proven = snapshot.history.good and not snapshot.is_between_releases
    return not is_proven or not set(spread.names_on[name]) <= set(spread.installed[name])


def _add_shortage(host: HostPlan, shortage: PlanProblem) -> None:
    """A host that is being onboarded can only lessen it."""
    acceptance = host.snapshot.acceptance if host.snapshot else None
    if REPLICAS in host.host.settings.ignore_checks or (acceptance and acceptance.state != "accepted"):
        host.notes.append(PlanProblem(REPLICAS, shortage.message, "Free GPUs, add hosts, or lower fleet_replicas."))
    else:
        host.shortages.append(shortage)


def plan_handovers(plan: Plan, spreads: Mapping[str, Spread]) -> None:
    """A host in maintenance was not asked, and may run replicas."""
    for spread in spreads.values():
        successors = {name for name in spread.names_on if _awaits_replica(plan[name], spread)}
        for name, kept in spread.names_on.items():
            host = plan[name]
            host.spreads[spread.name] = spread
            loses = host.host.leaving or set(spread.installed.get(name, ())).difference(kept)
            if loses and REPLICAS not in host.host.settings.ignore_checks:
                host.successors |= successors - {name}
            if spread.shortage:
                _add_shortage(host, spread.shortage)
