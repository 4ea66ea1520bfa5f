"""The hosts of a group, side by side."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from gpufleet.plan.model import HostPlan
from gpufleet.validation import Finding, Group, check, skip, warn

TRAITS = ("driver", "GPUs", "stack", "torch")
KINDS_NAMED = 4


def _traits(host: HostPlan) -> dict[str, str]:
    """Only those that are known: a host with a broken driver has its own finding."""
    found = {}
    if host.snapshot and host.on_gpus:
        found["driver"] = host.snapshot.driver.version
        if not any(gpu.error for gpu in host.snapshot.driver.gpus):
            kinds = Counter(gpu.name for gpu in host.own_gpus)
            found["GPUs"] = " and ".join(f"{count} x {name}" for name, count in sorted(kinds.items()))
    if stack := host.installed_torch:
        found["stack"] = stack.name
    elif torch := host.runtime.torch:
        found["torch"] = torch.version
    return found


@check("group.uniform", per="group")
def hosts_are_alike(group: Group) -> Iterator[Finding]:
    """The host has the driver, the GPUs and the stack that most of its group have.

    A difference is a warning, on the odd one out or, where no kind is the most common, on all. Only the hosts that a
    validation examines are compared, and unmanaged ones by their torch.
    """
    traits = {host.name: _traits(host.plan) for host in group.hosts}
    differences: dict[str, dict[str, str]] = defaultdict(dict)
    alone = dict.fromkeys(traits)
    for trait in TRAITS:
        values = {name: own[trait] for name, own in traits.items() if trait in own}
        if len(values) < 2:
            continue
        (usual, count), *rest = ranked = Counter(values.values()).most_common()
        kinds = ", ".join(value for value, _ in ranked[:KINDS_NAMED]) + ", ..." * bool(ranked[KINDS_NAMED:])
        for name, value in values.items():
            alone.pop(name, None)
            if rest and rest[0][1] == count:  # none is the odd one out
                differences[name][trait] = f"the hosts of the group {group.name} differ in their {trait}: {kinds}"
            elif value != usual:
                others = f"{count} hosts of the group {group.name} have {usual}"
                differences[name][trait] = f"the host has {trait} {value}, but {others}"
    for name, found in differences.items():
        fix = f"Bring its {' and '.join(found)} in line, or give it a group of its own."
        yield warn("; ".join(found.values()), fix).about(name)
    yield from (skip("there is no host to compare it with").about(name) for name in alone)
