"""When replicas move: the new ones come up before the old ones stop."""

from collections import defaultdict
from collections.abc import Mapping

from gpufleet.agent.core.layout import entry_of
from gpufleet.errors import PlanProblem
from gpufleet.fleet.fleet import Fleet
from gpufleet.fleet.host import FleetHost
from gpufleet.plan.model import HostPlan, Plan
from gpufleet.plan.spread import MORE_ROOM, REPLICAS, Spread
from gpufleet.snapshot.host import Snapshot


def _awaits_replica(host: HostPlan, spread: Spread) -> bool:
    """It is given one that has never come up there."""
    name, snapshot = host.host.name, host.snapshot
    if not snapshot or name not in spread.installed or not spread.names_on[name]:
        return False
    is_proven = snapshot.history.good and not snapshot.is_between_releases
    return not is_proven or not set(spread.names_on[name]) <= set(spread.installed[name])


def _successors(plan: Plan, spread: Spread) -> set[str]:
    """A silent host is taken at its record, but is not trusted with the last replica."""
    holders = {name for name, given in spread.names_on.items() if given}
    if not holders & spread.installed.keys():
        return holders
    return {name for name in holders if _awaits_replica(plan[name], spread)}


def _add_shortage(host: HostPlan, spread: Spread, shortage: PlanProblem) -> None:
    """A host that is being onboarded can only lessen it."""
    acceptance = host.snapshot.acceptance if host.snapshot else None
    is_waived = REPLICAS in host.host.settings.ignore_checks and not spread.would_shrink
    if is_waived or (acceptance and acceptance.state != "accepted"):
        host.notes.append(PlanProblem(REPLICAS, shortage.message, MORE_ROOM))
    else:
        host.shortages.append(shortage)


def former_entries(snapshot: Snapshot, host: FleetHost) -> set[str]:
    """Those of which it still has a replica, and that were taken from it, or renamed."""
    gone = (service for service in snapshot.services if not host.declares(service))
    return {entry for service in gone for entry in (service, entry_of(service)) if entry in snapshot.placements}


def plan_handovers(fleet: Fleet, plan: Plan, spreads: Mapping[str, Spread]) -> None:
    """A host in maintenance was not asked, and may run replicas."""
    successors = {name: _successors(plan, spread) for name, spread in spreads.items()}
    lost: dict[str, set[str]] = defaultdict(set)
    for spread in spreads.values():
        for name, kept in spread.names_on.items():
            plan[name].spreads[spread.name] = spread
            if plan[name].host.leaving or set(spread.installed.get(name, ())).difference(kept):
                lost[name].add(spread.name)
            if spread.shortage:
                _add_shortage(plan[name], spread, spread.shortage)
    for name, host in plan.items():
        for entry in former_entries(host.snapshot, fleet.hosts[name]) if host.snapshot else ():
            lost[name] |= {entry} if entry in spreads else host.spreads.keys()
        if REPLICAS not in host.host.settings.ignore_checks:
            host.successors = {other for entry in lost[name] for other in successors[entry]} - {name}
