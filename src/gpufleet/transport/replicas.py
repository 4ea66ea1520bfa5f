"""Asking the hosts outside a limit which commit of a model they have."""

from collections.abc import Collection, Mapping

from gpufleet.agent.core.model_manifest import is_commit
from gpufleet.fleet.fleet import Fleet
from gpufleet.snapshot.host import Snapshot
from gpufleet.transport.remote import Remote
from gpufleet.transport.snapshots import collect_snapshots


def collect_replicas(
    fleet: Fleet,
    remotes: Mapping[str, Remote],
    chosen: Mapping[str, Snapshot],
    asked: Collection[str],
    timeout: float,
    to_compare: bool = False,
) -> dict[str, Snapshot]:
    """Those that share a branch or tag with a chosen host that has no commit of it yet, or with any `to_compare`."""
    names: set[str] = set()
    for ref, hosts in fleet.replicas.items():
        states = [chosen[name].models.get(ref.label) for name in hosts if name in chosen]
        if not is_commit(ref.revision) and any(state and (to_compare or not state.commit) for state in states):
            names.update(hosts)
    return collect_snapshots(fleet, remotes, sorted(names.difference(asked)), timeout)[0]
