"""Which commit of a hub model each host gets: the one that it had, else the one that its replicas have."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from gpufleet.agent.core.model_manifest import is_commit
from gpufleet.errors import PlanProblem, UsageError
from gpufleet.fleet.fleet import Fleet
from gpufleet.plan.model import HostPlan, Plan, Replicas
from gpufleet.services.base import Pin
from gpufleet.settings import ModelRef, in_workspace
from gpufleet.snapshot.host import Snapshot
from gpufleet.stacks.bundle import Bundle

CHECK = "model.commit"


def commit_on(snapshot: Snapshot | None, ref: ModelRef) -> str | None:
    state = snapshot.models.get(ref.label) if snapshot else None
    return state.commit if state else None


def _is_due(plan: HostPlan, ref: ModelRef) -> bool:
    state = plan.snapshot.models.get(ref.label) if plan.snapshot else None
    return bool(plan.host.deployed and state and state.replace)


def _in_bundle(workspace: Path, plan: HostPlan, ref: ModelRef) -> str | None:
    with suppress(UsageError):  # a deploy reports a damaged bundle
        folder = plan.host.settings.bundle
        return Bundle(in_workspace(workspace, folder)).commit(ref) if folder else None
    return None


def _replicas(ref: ModelRef, hosts: list[str], snapshots: Mapping[str, Snapshot]) -> Replicas:
    by_commit = defaultdict(list)
    for name in hosts:
        if commit := commit_on(snapshots.get(name), ref):
            by_commit[commit].append(name)
    unasked = [name for name in hosts if name not in snapshots or "models" in snapshots[name].errors]
    return Replicas(dict(sorted(by_commit.items(), key=lambda item: -len(item[1]))), unasked)


def _refusals(plan: HostPlan, ref: ModelRef, commit: str | None, bundled: str | None) -> Iterator[tuple[str, str]]:
    own, replicas = commit_on(plan.snapshot, ref), plan.replicas[ref]
    waived = CHECK in plan.host.settings.ignore_checks
    if not own and len(replicas.by_commit) > 1 and not waived:
        yield f"{ref.label} is not the same on its replicas: {replicas}", "Set `revision` to the commit to serve."
    elif bundled and bundled != commit and (own or not waived):
        holders = ", ".join(replicas.by_commit.get(commit or "", [])) or "the bundle of another host"
        message = f"the bundle has {ref.label} at commit {bundled}, but it is at {commit} on {holders}"
        yield message, f'Set "revision": "{commit}" to stay, or "{bundled}" to move. Then run `invoke bundle`.'


def pin_commits(fleet: Fleet, plan: Plan, snapshots: Mapping[str, Snapshot]) -> None:
    """`snapshots` may have replicas that the plan did not examine."""
    for ref, offering in fleet.replicas.items():
        hosts = [name for name in offering if any(ref in one.spec.model_refs() for one in plan[name].services)]
        # A replica that moves takes its commit along.
        having = {
            *hosts,
            *(name for name in offering for one in plan[name].spreads.values() if one.installed.get(name)),
        }
        replicas = _replicas(ref, [name for name in offering if name in having], snapshots)
        bundled = {name: _in_bundle(fleet.workspace, plan[name], ref) for name in hosts if _is_due(plan[name], ref)}
        # One for all new replicas: if nobody knows the commit yet, the first to ask the hub decides for the rest.
        shared = Pin(next(filter(None, [*replicas.by_commit, *bundled.values()]), None))
        for host in (plan[name] for name in hosts):
            host.replicas[ref] = replicas
            own, offered = commit_on(host.snapshot, ref), bundled.get(host.host.name)
            pin = Pin(own) if own else shared
            if host.host.name in bundled:
                refusals = [
                    PlanProblem(CHECK, *one, placement_error=True) for one in _refusals(host, ref, pin.commit, offered)
                ]
                host.problems += refusals
                pin = Pin(offered) if offered and not refusals else pin
                if not own and not replicas.by_commit and replicas.unasked and not is_commit(ref.revision):
                    message = (
                        f"{ref.label} may get another commit than on {', '.join(replicas.unasked)}, which did not tell"
                    )
                    host.notes.append(PlanProblem(CHECK, message, "To be sure, set `revision` to a commit."))
            for service in (service for service in host.services if ref in service.spec.model_refs()):
                service.pins[ref] = pin
