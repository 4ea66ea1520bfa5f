"""Taking snapshots of hosts that are about to be changed."""

from collections.abc import Collection, Mapping

from gpufleet.agent.core import lease
from gpufleet.agent.core.common import HostError
from gpufleet.fleet.fleet import Fleet
from gpufleet.snapshot.host import Snapshot
from gpufleet.transport.remote import Remote, on_each
from gpufleet.transport.snapshots import PROBE_SECONDS, collect_snapshots

# More than a validation gives: a host that is being deployed to is often busy.
PATIENT_SECONDS = 2 * PROBE_SECONDS
ORPHAN_SECONDS = 3600


def collect_settled(
    fleet: Fleet, remotes: Mapping[str, Remote], names: list[str], chosen: Collection[str]
) -> tuple[dict[str, Snapshot], dict[str, HostError]]:
    """A chosen host on which an interrupted deploy is still switching is examined again when that has ended."""
    snapshots, failures = collect_snapshots(fleet, remotes, names, PATIENT_SECONDS)
    moving = [name for name, one in snapshots.items() if name in chosen and one.lease.busy and not one.lease.holder]

    def outwait(name: str) -> None:
        layout = snapshots.pop(name).layout
        remotes[name].run(lease.outwait, ORPHAN_SECONDS + PATIENT_SECONDS)(layout=layout, seconds=ORPHAN_SECONDS)

    settled, stuck = on_each(moving, outwait)
    again, lost = collect_snapshots(fleet, remotes, settled, PATIENT_SECONDS)
    return snapshots | again, failures | stuck | lost
