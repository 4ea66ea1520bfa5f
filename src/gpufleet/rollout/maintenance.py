"""Taking a host out of service."""

from collections.abc import Mapping

from gpufleet.agent.actions import release
from gpufleet.agent.core.common import HostError
from gpufleet.fleet.fleet import Fleet
from gpufleet.rollout import traffic
from gpufleet.rollout.deadlines import STORED_STEP_SECONDS
from gpufleet.rollout.snapshots import PATIENT_SECONDS
from gpufleet.services.base import PlannedService
from gpufleet.snapshot.host import Snapshot
from gpufleet.transport import leases
from gpufleet.transport.remote import Remote
from gpufleet.transport.snapshots import snapshot_of


def is_in_service(snapshot: Snapshot) -> bool:
    """It runs a service, or would after a reboot."""
    return any(
        one.state != "stopped" or (one.manager == "systemd" and one.enabled) for one in snapshot.services.values()
    )


def snapshot_of_leaving(fleet: Fleet, remotes: Mapping[str, Remote], name: str) -> Snapshot:
    """Examine a host in maintenance. Raise HostError if it cannot be told whether that still serves."""
    try:
        snapshot = snapshot_of(fleet, remotes[name], PATIENT_SECONDS, remotes)
        if snapshot.state.refusal:
            raise HostError(*snapshot.state.refusal)
        if error := snapshot.errors.get("services"):
            raise HostError(f"its services could not be read: {error}")
    except HostError as failure:
        raise HostError(f"the host is in maintenance, and may still serve: {failure.message}", failure.fix) from None
    return snapshot


def withdraw(remotes: Mapping[str, Remote], name: str, snapshot: Snapshot, services: list[PlannedService]) -> None:
    """Take its services out of traffic, drain them and stop them."""
    leases.hold(remotes[name], snapshot)
    traffic.take_out(remotes, services, None)
    traffic.drain(remotes, services, None)
    remotes[name].run(release.withdraw, STORED_STEP_SECONDS)(snapshot.layout)
