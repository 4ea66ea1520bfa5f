"""rollback."""

from collections import defaultdict

from gpufleet.agent.core.common import HostError
from gpufleet.cli.context import Context, report
from gpufleet.cli.rolling import roll
from gpufleet.fleet.ranges import host_ranges
from gpufleet.plan.build import make_plan
from gpufleet.plan.replicas import spread_replicas
from gpufleet.plan.spans import with_partners
from gpufleet.rollout.moves import Rollback
from gpufleet.rollout.snapshots import collect_settled
from gpufleet.rollout.way_back import pair_up, spans_on_the_way_back
from gpufleet.snapshot.host import Snapshot


def _unreadable(name: str, snapshot: Snapshot) -> HostError | None:
    """Why it is unknown whether, or to what, the host would go back."""
    if snapshot.state.refusal:
        return HostError(*snapshot.state.refusal)
    errors = [snapshot.errors[part] for part in ("state", "history", "release") if part in snapshot.errors]
    errors += [fault.message for fault in snapshot.state.damaged("history", "previous release", "acceptance")]
    return HostError(f"its releases are unknown: {errors[0]}", f"invoke repair --limit {name}") if errors else None


def _why_it_stays(snapshot: Snapshot, newest: str, unfinished: bool) -> str | None:
    if snapshot.quarantined:
        return "it has not passed its onboarding"
    if unfinished:
        return None if snapshot.is_between_releases else "the unfinished switches are undone first"
    if not snapshot.history.previous:
        return "it has no previous release"
    if snapshot.history.deploy != newest:
        return "the last deploy did not change it. --limit can choose it"
    return None


def _due(snapshots: dict[str, Snapshot]) -> list[str]:
    """Only hosts that the newest deploy changed go back: the others' previous releases are from before that."""
    unfinished = [name for name, one in snapshots.items() if one.is_between_releases and not one.quarantined]
    if unfinished:
        print(f"{host_ranges(unfinished)}: a switch did not end. Only that is undone; run it again to go further back.")
    newest = max((one.history.deploy or "" for one in snapshots.values()), default="")
    by_reason: dict[str | None, list[str]] = defaultdict(list)
    for name, snapshot in snapshots.items():
        by_reason[_why_it_stays(snapshot, newest, bool(unfinished))].append(name)
    for reason in filter(None, by_reason):
        print(f"{host_ranges(by_reason[reason])}: left alone, since {reason}.")
    return by_reason[None]


def rollback(inventory: str, limit: str | None) -> int:
    context = Context(inventory, limit)
    fleet = context.fleet
    chosen = context.deployed()
    snapshots, failures = collect_settled(fleet, context.remotes, fleet.with_addressed(chosen), chosen)
    plan = make_plan(fleet, snapshots, spreads=spread_replicas(fleet, snapshots, as_running=True))
    chosen = with_partners(plan, chosen)
    if others := [name for name in context.hosts if name not in chosen]:
        print(f"{host_ranges(others)}: left alone, as unmanaged or in maintenance.")
    failures |= {name: failure for name, one in snapshots.items() if (failure := _unreadable(name, one))}
    due = _due({name: snapshots[name] for name in chosen if name not in failures})
    if report({name: failures[name] for name in chosen if name in failures}):
        message = "nothing was rolled back: the last deploy may have changed only hosts that cannot be read"
        raise HostError(message, f"To take the others back: invoke rollback --limit {','.join(due)}" if due else "")
    if not due:
        raise HostError(
            "no host that the last deploy changed has a previous release", "Change the inventory, and deploy."
        )

    # One that lost a replica gets it back before the one that gained it gives it up.
    due.sort(key=lambda name: sum(bool(plan[name].entry_of(one)) for one in snapshots[name].services))
    stay = pair_up(plan, spans_on_the_way_back(plan, context.remotes, due))
    failures = roll(context, plan, {name: Rollback(context.remotes[name], plan[name], stay[name]) for name in due})
    if back := [name for name in due if name not in failures]:
        print(f"Rolled back: {host_ranges(back)}. Change the inventory back too, or the next deploy undoes this.")
    return report(failures)
