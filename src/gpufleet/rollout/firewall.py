"""A host's firewall during a rollout: wide enough for both releases first, and as planned afterwards."""

from gpufleet.agent.actions import firewall
from gpufleet.plan.changes import Changes
from gpufleet.rollout.snapshots import PATIENT_SECONDS
from gpufleet.snapshot.records import Firewall
from gpufleet.transport import leases
from gpufleet.transport.remote import Remote


def _load(remote: Remote, changes: Changes, wanted: Firewall | None) -> None:
    leases.hold(remote, changes.snapshot)
    remote.run(firewall.apply, PATIENT_SECONDS)(changes.snapshot.layout, wanted.to_json() if wanted else None)


def widen(remote: Remote, changes: Changes) -> None:
    if changes.interim_firewall != changes.snapshot.firewall or changes.snapshot.state.damaged("firewall"):
        _load(remote, changes, changes.interim_firewall)


def narrow(remote: Remote, changes: Changes, a_switch_failed: bool) -> None:
    if changes.interim_firewall == changes.plan.firewall:
        return
    if a_switch_failed:
        remote.log("the firewall keeps the old peers and ports too, since a switch failed")
    else:
        _load(remote, changes, changes.plan.firewall)
