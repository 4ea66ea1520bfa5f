"""When replicas move: the new ones come up, then their routers learn of them, and then the old ones stop."""

from collections.abc import Mapping

from gpufleet.errors import PlanProblem
from gpufleet.fleet.fleet import Fleet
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


def plan_handovers(fleet: Fleet, plan: Plan, spreads: Mapping[str, Spread]) -> None:
    """`fleet` has the entries as the inventory has them. A host in maintenance was not asked, and may run replicas."""
    for spread in spreads.values():
        hosts = [plan[name] for name in spread.reasons]
        entries = (one for name in spread.reasons for one in fleet.services[name] if one.name == spread.name)
        routers = {client.host for entry in entries for client in entry.clients}
        successors = {host.host.name for host in hosts if _awaits_replica(host, spread)}
        losers = [
            name
            for name, kept in spread.names_on.items()
            if plan[name].host.leaving or set(spread.installed.get(name, ())).difference(kept)
        ]
        for host in hosts:
            host.spreads[spread.name] = spread
        for name in losers:
            plan[name].routers |= routers - {name}
        for name in {*losers, *routers} if losers else ():
            if REPLICAS not in plan[name].host.settings.ignore_checks:
                plan[name].successors |= successors - {name}
        if spread.shortage:
            # A router would drop the replicas that the refused hosts go on running.
            is_refused = any(REPLICAS not in host.host.settings.ignore_checks for host in hosts)
            for name in {*spread.reasons, *(routers if is_refused else ())}:
                _add_shortage(plan[name], spread.shortage)
