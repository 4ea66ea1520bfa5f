"""Which stacks a host runs now."""

from gpufleet.snapshot.host import Snapshot
from gpufleet.snapshot.stacks import InstalledStack


def current_stacks(snapshot: Snapshot) -> dict[str, InstalledStack]:
    """Return the stacks of the current release that have a record, by id."""
    return ({snapshot.stack.id: snapshot.stack} if snapshot.stack else {}) | snapshot.stacks


def released_stack(snapshot: Snapshot, service: str) -> str | None:
    """Return the id of the stack that the current release gives a service."""
    entry = snapshot.remembered(service)
    return entry.stack or snapshot.release.stack if entry and snapshot.release else None


def lock_name(stack_id: str | None) -> str | None:
    return stack_id.rpartition("-")[0] if stack_id else None
