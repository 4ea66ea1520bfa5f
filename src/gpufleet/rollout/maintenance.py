"""Taking a host out of service."""

from gpufleet.agent.actions import release
from gpufleet.snapshot.host import Snapshot
from gpufleet.transport import leases
from gpufleet.transport.remote import Remote

# The host ends each drain and each wait at the deadline that it has stored. This only bounds a frozen host.
STORED_STEP_SECONDS = 2 * 3600


def is_in_service(snapshot: Snapshot) -> bool:
    """It runs a service, or would after a reboot."""
    return any(
        one.state != "stopped" or (one.manager == "systemd" and one.enabled) for one in snapshot.services.values()
    )


def withdraw(remote: Remote, snapshot: Snapshot) -> None:
    leases.hold(remote, snapshot)
    remote.run(release.withdraw, STORED_STEP_SECONDS)(layout=snapshot.layout)
