"""What the checks of a GPU's readings have in common."""

from collections.abc import Iterator, Sequence

from gpufleet.snapshot.hardware import Gpu, numbered
from gpufleet.validation.findings import Finding, ok, skip, unknown
from gpufleet.validation.host import Host

SLOWDOWNS = {
    0x4: "its power cap",
    0x8: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "overheating",
    0x80: "the power brake",
}


def slowdowns_in(bits: int) -> str:
    return ", ".join(name for bit, name in SLOWDOWNS.items() if bits & bit) or hex(bits)


def examined_gpus(host: Host) -> list[Gpu]:
    """Those of a host that uses GPUs, the broken ones too, but not a display GPU that no service uses."""
    return [] if host.settings.device == "cpu" else host.plan.own_gpus


def rest_of_gpus(host: Host, readings: Sequence[str], faulty: Sequence[Gpu], well: str) -> Iterator[Finding]:
    """The findings for the GPUs in which a check found no fault: unread, unsupported, or well."""
    gpus = [gpu for gpu in examined_gpus(host) if gpu not in faulty and (gpu.unmeasured or not gpu.error)]
    reasons = {gpu.index: gpu.error or next(filter(None, map(gpu.unread.get, readings)), None) for gpu in gpus}
    if unread := [gpu for gpu in gpus if reasons[gpu.index]]:
        message = f"{numbered(unread)} could not be read: {reasons[unread[0].index]}"
        yield unknown(message, fix="See whether nvidia-smi answers for this user.")
    measured = [gpu for gpu in gpus if any(getattr(gpu, name) not in (None, []) for name in readings)]
    if sound := [gpu for gpu in measured if gpu not in unread]:
        yield ok(f"{numbered(sound)}: {well}")
    elif not unread and not faulty:
        yield skip("the GPUs or the driver do not report it" if gpus else "the host uses no GPU")
