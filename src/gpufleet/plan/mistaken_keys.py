"""Keys of the user's own whose values look like services: `fastchat_model_workers` for `fastchat_workers`."""

from collections.abc import Collection, Iterator
from difflib import get_close_matches

from gpufleet.errors import PlanProblem
from gpufleet.fleet.host import FleetHost, HostSettings
from gpufleet.services import KINDS


def _lookalikes(host: FleetHost) -> Iterator[tuple[str, str, set[object]]]:
    """Each such key, the one that it may stand for, and the names of the services that it would declare."""
    kinds = {kind.inventory_key: kind for kind in KINDS}
    for key, value in host.data.items():
        if key in {*kinds, *HostSettings.model_fields, *host.settings.own_keys} or str(key).startswith(("_", "ssh_")):
            continue
        entries = list(value) if isinstance(value, list | tuple) else [value]
        if not entries or not all(isinstance(entry, dict) for entry in entries):
            continue
        near = get_close_matches(str(key), kinds, n=len(kinds), cutoff=0)
        has_model = all("name" in entry and entry.keys() & {"model", "models"} for entry in entries)
        for meant in near if has_model else get_close_matches(str(key), kinds, n=1):
            fields = kinds[meant].model_fields
            if all(entry.keys() & fields.keys() >= entry.keys() & {"model", "models"} for entry in entries):
                yield str(key), meant, {str(entry.get("name", fields["name"].default)) for entry in entries}
                break


def mistaken_keys(host: FleetHost, removals: Collection[str]) -> Iterator[tuple[PlanProblem, bool]]:
    """Each with whether it stops a deploy, which it does if a service that it names would be removed."""
    for key, meant, names in _lookalikes(host):
        lost = sorted(name for name in removals if name in names)
        message = f"{key} looks like services, but is no key of gpufleet's"
        fix = f'Did you mean {meant!r}? If it is your own, add "own_keys": ["{key}"].'
        yield (
            PlanProblem("service.config", message + f", so {', '.join(lost)} would be removed" * bool(lost), fix),
            bool(lost),
        )
