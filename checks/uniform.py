"""A host's GPUs beside each other, and beside what was ordered."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from gpufleet.snapshot.hardware import Gpu, numbered
from gpufleet.validation import Finding, Host, check, fail, ok, skip, warn
from gpufleet.validation.gpus import examined_gpus

# ECC takes a sixteenth of the memory of some GPUs.
LIKE_MEMORY, SOLD_MEMORY = 0.9, 0.95
VENDOR = "Have the vendor replace it, or correct the inventory's thresholds."
# What should be the same on GPUs of one model, and the fix.
TRAITS: list[tuple[Callable[[Gpu], str | None], str]] = [
    (lambda gpu: gpu.vbios and f"VBIOS {gpu.vbios}", "Ask the vendor for one VBIOS on all."),
    (
        lambda gpu: None if "ecc_errors" in gpu.unread else "no ECC" if gpu.ecc_errors is None else "ECC",
        "Turn ECC on with nvidia-smi -e 1, and reboot.",
    ),
    (
        lambda gpu: f"a power limit of {gpu.power_limits[0]} W" if gpu.power_limits else None,
        "Give them one limit with nvidia-smi -pl.",
    ),
]


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower())) - {"nvidia"}


def _grouped(gpus: list[Gpu], trait: Callable[[Gpu], str | None]) -> dict[str, list[Gpu]]:
    """The most common first."""
    groups = defaultdict(list)
    for gpu in gpus:
        if text := trait(gpu):
            groups[text].append(gpu)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def _listed(groups: dict[str, list[Gpu]]) -> str:
    return "; ".join(f"{numbered(gpus)}: {text}" for text, gpus in reversed(groups.items()))


def _model(gpu: Gpu, gpus: list[Gpu]) -> str:
    """Without root, a GPU in MIG mode does not tell its memory."""
    sizes = [other.total_mib for other in gpus if other.name == gpu.name]
    size = max(one for one in sizes if not gpu.total_mib or LIKE_MEMORY * one <= gpu.total_mib)
    return f"{gpu.name} with {size / 1024:.0f} GiB" if size else gpu.name


def _against_the_order(host: Host, gpus: list[Gpu]) -> Iterator[Finding]:
    name, gigabytes = host.thresholds.gpu_name, host.thresholds.gpu_memory_gb
    if name and (others := [gpu for gpu in gpus if not _words(name) <= _words(gpu.name)]):
        yield fail(f"the inventory expects {name}, but {_listed(_grouped(others, lambda gpu: gpu.name))}", VENDOR)
    if gigabytes and (small := [gpu for gpu in gpus if 0 < gpu.total_mib << 20 < SOLD_MEMORY * gigabytes * 1e9]):
        sizes = _listed(_grouped(small, lambda gpu: f"{gpu.total_mib / 1024:.0f} GiB"))
        yield fail(f"the inventory expects {gigabytes:g} GB on each GPU, but {sizes}", VENDOR)


def _differences(models: dict[str, list[Gpu]]) -> Iterator[Finding]:
    sizes = [len(gpus) for gpus in models.values()]
    if len(models) > 1:
        # A workstation may well have two kinds, or a server four of each. Nobody orders seven and one.
        finding = fail if sizes[0] >= 3 * sizes[-1] else warn
        fix = 'Have the odd one replaced. If it is by design, add "gpu.uniform" to ignore_checks.'
        yield finding(f"the GPUs differ: {_listed(models)}", fix)
    for gpus in models.values():
        for trait, fix in TRAITS:
            if len(groups := _grouped(gpus, trait)) > 1:
                yield warn(f"like GPUs differ: {_listed(groups)}", fix)


@check("gpu.uniform", needs=["driver.libraries"], reads=["driver"])
def gpus_are_alike(host: Host) -> Iterator[Finding]:
    """The host's compute GPUs are of one model and size, and are what `gpu_name` and `gpu_memory_gb` expect.

    A mix fails where one kind is outnumbered three to one, and is otherwise a warning. So is another VBIOS, ECC mode
    or power limit among GPUs of one model.
    """
    gpus = [gpu for gpu in examined_gpus(host) if not gpu.error]
    models = _grouped(gpus, lambda gpu: _model(gpu, gpus))
    if not gpus and host.settings.device != "cpu" and (host.thresholds.gpu_name or host.thresholds.gpu_memory_gb):
        yield fail("the inventory names a GPU, but the driver lists none that works", "Check the driver and the GPUs.")
    elif not gpus:
        yield skip("the host uses no GPU")
    else:
        faults = list(_against_the_order(host, gpus)) or list(_differences(models))
        yield from faults or [ok(f"{len(gpus)} x {next(iter(models))}")]
