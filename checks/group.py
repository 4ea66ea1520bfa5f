"""The hosts of a group, side by side."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from gpufleet.plan.model import HostPlan
from gpufleet.validation import Finding, Group, check, skip, warn

TRAITS = ("driver", "GPUs", "stack", "torch")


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

    A difference is a warning, on the odd one out. Only the hosts that a validation examines are compared, and
    unmanaged ones by their torch.
    """
    traits = {host.name: _traits(host.plan) for host in group.hosts}
    differences: dict[str, dict[str, str]] = defaultdict(dict)
    alone = dict.fromkeys(traits)
    for trait in TRAITS:
        values = {name: own[trait] for name, own in traits.items() if trait in own}
        if len(values) < 2:
            continue
        usual, count = Counter(values.values()).most_common(1)[0]  # in a tie, the first host's
        first = next(name for name in values if values[name] == usual)
        others = f"{count} of {group.name} have" if count > 1 else f"{first} of {group.name} has"
        for name, value in values.items():
            alone.pop(name, None)
            if value != usual:
                differences[name][trait] = f"the host has {trait} {value}, but {others} {usual}"
    for name, found in differences.items():
        fix = f"Bring its {' and '.join(found)} in line, or give it a group of its own."
        yield warn("; ".join(found.values()), fix).about(name)
    yield from (skip("there is no host to compare it with").about(name) for name in alone)
