"""How the hosts of a group differ."""

from collections import Counter, defaultdict

from gpufleet.fleet.fleet import Fleet
from gpufleet.plan.model import HostPlan, Plan


def _traits(host: HostPlan) -> dict[str, str]:
    """Only those that are known: a host with a broken driver has its own finding."""
    found: dict[str, str] = {}
    if host.snapshot is None:
        return found
    driver, stack, torch = host.snapshot.driver, host.snapshot.stack, host.snapshot.runtime.torch
    if host.on_gpus:
        found["driver"] = driver.version
    if host.on_gpus and driver.gpus == driver.working_gpus:
        kinds = Counter(gpu.name for gpu in host.own_gpus)
        found["GPUs"] = " and ".join(f"{count} x {name}" for name, count in sorted(kinds.items()))
    if stack:
        found["stack"] = stack.name
    elif torch:
        found["torch"] = torch.version
    return found


def odd_ones_out(fleet: Fleet, plan: Plan) -> dict[str, list[str]]:
    """For each host that could be compared with another, where it differs from most or, in a tie, the first."""
    traits = {name: _traits(host) for name, host in plan.items()}
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for group, names in fleet.groups.items():
        for trait in ("driver", "GPUs", "stack", "torch"):
            values = {name: traits[name][trait] for name in names if trait in traits[name]}
            if len(values) < 2:
                continue
            usual, count = Counter(values.values()).most_common(1)[0]
            others = (
                f"{count} of {group} have"
                if count > 1
                else f"{next(name for name in values if values[name] == usual)} of {group} has"
            )
            for name, value in values.items():
                differences = found[name]
                if value != usual:
                    differences.setdefault(trait, f"it has {trait} {value}, but {others} {usual}")
    return {name: list(differences.values()) for name, differences in found.items()}
