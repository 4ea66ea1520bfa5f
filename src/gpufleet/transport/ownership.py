"""Whose a host's prefix is. A command must not change what another entry or another inventory deployed."""

from collections import defaultdict
from collections.abc import Mapping

from gpufleet.fleet.fleet import Fleet
from gpufleet.fleet.identity import ID_FILE, origins, workspace_ids
from gpufleet.snapshot.host import Snapshot
from gpufleet.snapshot.records import Owner

TAKE_OVER = "take_over_prefix"
MOST_ORIGINS = 30


def _claim(fleet: Fleet, name: str, before: Owner | None) -> Owner | None:
    """None where the record is right already. `before` is that of this same inventory, perhaps from another clone."""
    ids, sources = workspace_ids(fleet.workspace), list(fleet.sources)
    if before and ids and (before.entry, before.workspace, before.inventories) == (name, ids, sources):
        return None
    places = list(dict.fromkeys([*(before.origins if before else []), *origins(fleet.workspace)]))[-MOST_ORIGINS:]
    claim = Owner(
        entry=name, workspace=ids or (before.workspace if before else []), origins=places, inventories=sources
    )
    return None if claim == before else claim


def _why_not_ours(fleet: Fleet, name: str, snapshot: Snapshot, owner: Owner) -> str | None:
    ids = workspace_ids(fleet.workspace)
    if ids and owner.workspace:
        is_ours = bool(set(ids) & set(owner.workspace))
    else:
        is_ours = bool(set(owner.origins) & set(origins(fleet.workspace)))
    if not ids and not owner.workspace:
        # A copy that is not in git cannot be told from another site's, and passes while it removes nothing.
        is_ours |= all(fleet.hosts[name].declares(service) for service in snapshot.services)
    if not is_ours:
        return "another workspace"
    # One that is gone was renamed.
    still_there = [file for file in owner.inventories if (fleet.workspace / file).exists()]
    if fleet.sources and still_there and not set(still_there) & set(fleet.sources):
        return ", ".join(still_there)
    return None


def former_entries(fleet: Fleet, snapshots: Mapping[str, Snapshot]) -> set[str]:
    """The other entries that deployed these hosts. Only a look at them tells a second entry from a renamed one."""
    owners = {one.state.owner.entry for one in snapshots.values() if one.state.owner}
    return {name for name in owners - snapshots.keys() if name in fleet.hosts and fleet.hosts[name].settings.managed}


def judge(fleet: Fleet, snapshots: Mapping[str, Snapshot]) -> None:
    """Give each snapshot its refusal or, if the host's record of its owner is due, what that should say."""
    entries: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, snapshot in snapshots.items():
        if snapshot.state.machine:
            entries[snapshot.state.machine, snapshot.paths.prefix].append(name)
    for (_, prefix), names in entries.items():
        for name in names:
            state = snapshots[name].state
            other = _why_not_ours(fleet, name, snapshots[name], state.owner) if state.owner else None
            if names[1:]:
                message = f"{' and '.join(names)} are one machine, with one prefix, {prefix}"
                state.refusal = message, "Keep one entry, with all of that machine's services."
            elif other and state.owner and not fleet.hosts[name].settings.take_over_prefix:
                state.refusal = (
                    f"{prefix} was deployed from {other}, as {state.owner.entry}",
                    f"Use that inventory, with its {ID_FILE}, or another `prefix`. To take it over, which removes the "
                    f"services that this inventory lacks, deploy once with `--data {TAKE_OVER}=true`.",
                )
            elif not state.refusal:
                state.is_unclaimed = state.owner is None or other is not None
                state.claim = _claim(fleet, name, None if other else state.owner)
