"""The machine around the GPUs: its bus, its memory and its clock."""

from collections.abc import Iterator
from statistics import median

from gpufleet.plan.health import ask_provider, within_reach
from gpufleet.snapshot.platform import bus_address, fabric_ports
from gpufleet.validation import Finding, Host, Measurement, check, fail, ok, skip, unknown, warn
from gpufleet.validation.gpus import examined_gpus

PCIE = "host.pcie"
# Healthy links retry now and then. Our choice.
RETRIES_A_MINUTE = 1


def _names(host: Host) -> dict[str, str]:
    """By the key of its counters, each GPU and adapter that is in use, and each bridge above one."""
    gpus = [gpu for gpu in examined_gpus(host) if not gpu.error]
    ends = {bus_address(gpu.pci): f"GPU {gpu.index}" for gpu in gpus}
    ends |= {port.pci: port.device for port in host.snapshot.rdma if port.pci and not port.role}
    below: dict[str, list[str]] = {}
    for address in (address for address in ends if address in host.snapshot.pci):
        for bridge in host.snapshot.pci[address].above:
            below.setdefault(bridge, []).append(ends[address])
    bridges = {bridge: f"the bridge {bridge}, above {' and '.join(names)}," for bridge, names in below.items()}
    return ends | bridges | {gpu.uuid: f"GPU {gpu.index}" for gpu in gpus if gpu.pcie_replays is not None}


def _bus_faults(host: Host, names: dict[str, str]) -> Iterator[Finding]:
    snapshot, rises = host.snapshot, host.rises(PCIE)
    fix = within_reach(snapshot, "Reseat the card and its riser, and read the kernel log.", ask_provider("check it"))
    for key, name in names.items():
        if fatal := snapshot.pci[key].errors.get("fatal") if key in snapshot.pci else None:
            yield fail(f"{name} has had {fatal} fatal PCIe error{'s' * (fatal > 1)} since the boot", fix)
        for kind, rise in rises.by_device.get(key, {}).items():
            if kind == "nonfatal" or (kind != "fatal" and rise > RETRIES_A_MINUTE * max(rises.seconds, 600) / 60):
                what = {"replays": "PCIe replays", "nonfatal": "uncorrected PCIe errors"}.get(kind)
                yield warn(f"{name} has had {rise} {what or 'corrected PCIe errors'} {rises.span}", fix)
    for port in {port.card: port for port in fabric_ports(snapshot.rdma)}.values():
        lanes = snapshot.pci[port.pci].lanes if port.pci in snapshot.pci else None
        if lanes and lanes[0] < lanes[1]:
            yield warn(f"{port.device} has {lanes[0]} of {lanes[1]} PCIe lanes", fix)


@check(PCIE, reads=["pci"])
def bus_is_quiet(host: Host) -> Iterator[Finding]:
    """The GPUs, the RDMA adapters and the bridges above them have had no fatal PCIe error.

    Other errors and replays that [rise](machine.md#counters-that-rise) are a warning, as is an adapter that lacks
    lanes.
    """
    names, pci = _names(host), host.snapshot.pci
    if faults := list(_bus_faults(host, names)):
        yield from faults
    elif any(pci[key].errors if key in pci else key.startswith("GPU-") for key in names):
        first = "; a rise shows from the next validation" * (not host.rises(PCIE).seconds)
        yield ok(f"the PCIe error counters show no fault{first}")
    else:
        yield skip("no GPU or RDMA adapter has PCIe error counters")


@check("host.ecc", reads=["platform"])
def memory_is_sound(host: Host) -> Iterator[Finding]:
    """The host's own memory has had no uncorrected error since the boot.

    Many corrected ones are a warning. Without an EDAC driver, as in a virtual machine, it is skipped.
    """
    controllers = host.snapshot.platform.memory_errors
    corrected, uncorrected = sum(one.corrected for one in controllers), sum(one.uncorrected for one in controllers)
    counts = [Measurement("corrected", corrected), Measurement("uncorrected", uncorrected)]
    faulty = [one for one in controllers if (one.uncorrected if uncorrected else one.corrected)]
    where = ", ".join(name for one in faulty for name in one.modules or [one.controller])
    fix = within_reach(host.snapshot, "Have that memory module replaced.", ask_provider("replace the memory"))
    if not controllers:
        yield skip("the kernel does not count the errors of the host's memory")
    elif uncorrected:
        yield fail(f"the host's memory has had {uncorrected} uncorrected errors, in {where}", fix, measurements=counts)
    elif corrected and corrected >= host.thresholds.host_ecc_errors:
        yield warn(f"the host's memory has had {corrected} corrected errors, in {where}", fix, measurements=counts)
    else:
        yield ok(f"the host's memory has had no uncorrected error, and {corrected} corrected", measurements=counts)


@check("host.clock")
def clock_is_right(host: Host) -> Iterator[Finding]:
    """The host's clock agrees with the control machine's.

    An offset is a warning. Where most of three or more hosts share it, the control machine is blamed.
    """
    clock, limit = host.snapshot.clock, host.thresholds.clock_seconds
    if clock is None:
        yield unknown("the host's clock could not be read")
        return
    kept = {True: "NTP keeps it", False: "NTP does not keep it", None: "whether NTP keeps it is unknown"}
    if host.plan.host.local and not clock.synchronized:
        yield skip(f"it is the control machine's clock, and {kept[clock.synchronized]}")
    elif abs(clock.ahead) <= limit:
        yield ok(f"its clock shows no offset from the control machine's, and {kept[clock.synchronized]}")
    else:
        offsets = [one.snapshot.clock.ahead for one in host.fleet.values() if one.snapshot and one.snapshot.clock]
        shared = (
            len(offsets) > 2 and abs(usual := median(offsets)) > limit and abs(clock.ahead - usual) < abs(usual) / 2
        )
        if shared:
            yield warn("most hosts' clocks differ from the control machine's", "Set the control machine's clock.")
        else:
            offset = f"at least {abs(clock.ahead):.0f} s {'ahead of' if clock.ahead > 0 else 'behind'}"
            fix = "Check its time server, and the control machine's clock."
            fix = fix if clock.synchronized else "Run chrony or systemd-timesyncd on it."
            yield warn(f"its clock is {offset} the control machine's, and {kept[clock.synchronized]}", fix)
