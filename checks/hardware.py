"""The GPUs themselves."""

from collections import defaultdict
from collections.abc import Iterator

from gpufleet.plan.health import (
    Fault,
    ask_provider,
    bar_to_cuda,
    faults_of,
    fix_for,
    gpu_of,
    is_past,
    remedy_for,
    within_reach,
)
from gpufleet.snapshot.hardware import Gpu, Xid, numbered
from gpufleet.validation import Finding, Host, Measurement, blocked, check, fail, ok, skip, unknown, warn
from gpufleet.validation.gpus import examined_gpus, rest_of_gpus, slowdowns_in
from gpufleet.validation.links import Shortfall, fabric_shortfalls, nvlink_shortfall, pcie_shortfall


def _shortages(host: Host, own: set[int]) -> Iterator[tuple[int, str, int]]:
    """How many the driver lists, who expects more, and how many. Unused display GPUs count on neither side."""
    snapshot, wanted = host.snapshot, host.thresholds.gpus
    listed = snapshot.driver.gpus
    if wanted is not None:
        yield len(listed), "the inventory expects", wanted
        if wanted <= len(own):  # else a display GPU makes up the number, rightly or not
            return
    addresses = " ".join(gpu.pci.lower() for gpu in listed)
    unlisted = [address for address in snapshot.nvidia.old_displays if address not in addresses]
    if not snapshot.nvidia.in_container:
        yield len(listed), "the PCI bus has", len(snapshot.nvidia.gpus_on_bus) - len(unlisted)
    deployed = snapshot.release.gpus if snapshot.release else []
    yield sum(gpu.index in own or gpu.uuid in deployed for gpu in listed), "it was deployed with", len(deployed)
    yield len(listed), "a GPU host needs", int(host.settings.device == "cuda" and not host.plan.stacks)


@check("gpu.count", needs=["driver.libraries"], reads=["driver", "nvidia"])
def all_gpus_are_there(host: Host) -> Iterator[Finding]:
    """The driver lists all the GPUs.

    It compares with the threshold `gpus` or else with the PCI bus, outside a container, and with the last deploy.
    """
    snapshot = host.snapshot
    if snapshot.driver.error or host.settings.device == "cpu":
        yield skip("the host uses no GPU")
        return
    total, own = len(snapshot.driver.gpus), {gpu.index for gpu in examined_gpus(host)}
    found = [Measurement("gpus", total)]
    for count, source, number in _shortages(host, own):
        if count < number:
            fix = within_reach(
                snapshot, "Read the kernel log, and power-cycle the host.", ask_provider("bring it back")
            )
            fix += f' If it is right, set "thresholds": {{"gpus": {len(own)}}}.'
            yield fail(f"the driver lists {count} GPUs, but {source} {number}", fix, measurements=found)
            return
    unused = [gpu for gpu in snapshot.driver.gpus if gpu.index not in own]
    aside = f"; {numbered(unused)} is for a display, and is not judged" if unused else ""
    yield ok(f"the driver lists {total} GPU{'s' * (total != 1)}{aside}", measurements=found)


def _why_no_gpus(host: Host) -> Finding:
    if cause := host.fault(host.name, "driver.libraries"):
        return blocked(cause)
    unread = host.snapshot.driver.fault in ("silent", "denied") and host.settings.device != "cpu"
    return unknown("the GPUs could not be read") if unread else skip("the host uses no GPU")


def _own_xids(host: Host) -> Iterator[tuple[Xid, Gpu | None]]:
    snapshot, gpus = host.snapshot, examined_gpus(host)
    all_answer = bool(gpus) and not any(gpu.error for gpu in gpus)
    for xid in snapshot.xids if host.settings.device != "cpu" else ():
        gpu = gpu_of(xid, snapshot)
        # A container's kernel log has the GPUs of others too.
        of_others = gpu is None and not xid.of_switch and snapshot.nvidia.in_container and all_answer
        if not of_others and (gpu is None or gpu in gpus):
            yield xid, gpu


def _findings_of_gpu(host: Host, gpu: Gpu, xids: list[Xid]) -> Iterator[Finding]:
    snapshot, bar = host.snapshot, bar_to_cuda(gpu, host.snapshot)
    if faults := list(faults_of(gpu, snapshot, host.thresholds)):
        yield fail(f"GPU {gpu.index}: {'; '.join(one.message for one in faults)}", fix_for(faults, gpu, snapshot))
    elif bar and bar.check == "gpu.health":
        yield fail(f"GPU {gpu.index}: {bar.message}", bar.fix)
    doubts = [
        Fault(str(xid), remedy_for(xid, gpu))
        for xid in xids
        if xid.number in host.thresholds.reset_xids and xid.number not in host.thresholds.fatal_xids
    ]
    doubts += [Fault("the driver wants its traffic with peers drained", "reset")] * (gpu.recovery == "drain")
    yield from (warn(f"GPU {gpu.index}: {doubt.message}", fix_for([doubt], gpu, snapshot)) for doubt in doubts)


def _findings_of_no_gpu(host: Host, xids: list[Xid]) -> Iterator[Finding]:
    snapshot, fix = host.snapshot, fix_for([], None, host.snapshot)
    if snapshot.driver.fault == "lost":
        yield fail("the driver does not start: a GPU is lost", fix)
    for xid in xids:
        if xid.of_switch:
            reset = "Stop all that uses a GPU and Fabric Manager, run nvidia-smi -r, and start them again; or reboot."
            yield fail(f"the NVSwitch at {xid.pci}: {xid}", within_reach(snapshot, reset, ask_provider("reboot it")))
        elif xid.number in host.thresholds.fatal_xids:
            yield fail(f"the GPU at {xid.pci}: {xid}", fix)
        elif xid.number in host.thresholds.reset_xids:
            yield warn(f"the GPU at {xid.pci}: {xid}", fix)


@check("gpu.health")
def gpus_are_healthy(host: Host) -> Iterator[Finding]:
    """No GPU is lost, prohibits compute, needs a reset, or has a fatal Xid, an uncorrected ECC error or a bad remap.

    No NVSwitch has a fatal SXid. See [verdicts](gpus.md#verdicts) for when an Xid stops counting. Without the kernel
    log, which usually needs root, Xids are unknown, except in a container.
    """
    snapshot, gpus, logged = host.snapshot, examined_gpus(host), list(_own_xids(host))
    standing = [(xid, gpu) for xid, gpu in logged if not is_past(xid, snapshot)]
    found = {one.index: list(_findings_of_gpu(host, one, [x for x, gpu in standing if gpu is one])) for one in gpus}
    of_no_gpu = list(_findings_of_no_gpu(host, [xid for xid, gpu in standing if gpu is None]))
    yield from (finding for findings in [*found.values(), of_no_gpu] for finding in findings)
    if not gpus:
        if not any(finding.status == "fail" for finding in of_no_gpu):
            yield _why_no_gpus(host)
        return
    past = [f"GPU {gpu.index} is well again after {xid}" for xid, gpu in logged if gpu and is_past(xid, snapshot)]
    readings = ["uuid", "ecc_errors", "remap", "retirement_pending", "recovery", "compute_mode"]
    faulty = [gpu for gpu in gpus if found[gpu.index]]
    rest = list(rest_of_gpus(host, readings, faulty, "; ".join(["no fault is reported", *past])))
    error = snapshot.errors.get("xids")
    if error and not snapshot.nvidia.in_container:
        yield from (finding for finding in rest if finding.status != "pass")
        yield unknown(f"Xids are unknown, since the kernel log cannot be read: {error}", 'Validate with "_sudo": True.')
        return
    yield from rest
    if error and not all(gpu.recovery for gpu in gpus):
        yield skip("Xids are not examined: the container has no kernel log, and this driver tells no recovery action")


@check("gpu.throttle", needs=["driver.libraries"], reads=["driver"])
def gpus_run_at_speed(host: Host) -> Iterator[Finding]:
    """No GPU is slowed down by its hardware."""
    slowed = [gpu for gpu in examined_gpus(host) if (gpu.throttle_bits or 0) & host.thresholds.throttle_bits]
    fix = within_reach(
        host.snapshot,
        "Check its cooling, its power cables and the power supply.",
        ask_provider("check its cooling and power"),
    )
    for gpu in slowed:
        bits = (gpu.throttle_bits or 0) & host.thresholds.throttle_bits
        yield fail(f"GPU {gpu.index} is held back by {slowdowns_in(bits)}", fix)
    yield from rest_of_gpus(host, ["throttle_bits"], slowed, "no hardware slowdown")


def _shortfalls(host: Host, gpu: Gpu, gpus: list[Gpu]) -> Iterator[tuple[str, Shortfall]]:
    """Each with the threshold that would allow it."""
    if lanes := pcie_shortfall(gpu, gpus, host.thresholds.pcie_lanes):
        yield "pcie_lanes", lanes
    if links := nvlink_shortfall(gpu, gpus, host.thresholds.nvlinks, host.snapshot):
        yield "nvlinks", links
    yield from (("", fabric) for fabric in fabric_shortfalls(gpu))


@check("gpu.links", needs=["driver.libraries", "driver.fabric-manager"], reads=["driver"])
def links_are_whole(host: Host) -> Iterator[Finding]:
    """Each GPU has the PCIe lanes and the NVLinks that its siblings have, or that the inventory expects.

    See [verdicts](gpus.md#links). PCIe speed is not judged, since an idle link lowers it.
    """
    gpus = examined_gpus(host)
    found: dict[tuple[str, Shortfall], list[Gpu]] = defaultdict(list)
    for gpu in (gpu for gpu in gpus if not gpu.error):
        for key in _shortfalls(host, gpu, gpus):
            found[key].append(gpu)
    # The links to a GPU that is lost or hung are down too.
    cause = (
        host.fault(host.name, "gpu.health") if any(c.error or c.recovery in ("reset", "reboot") for c in gpus) else None
    )
    for (threshold, shortfall), short in found.items():
        fix = "Reseat it and its riser." if threshold == "pcie_lanes" else "Reset the GPUs, and check any bridge."
        allow = f' If it is by design, set "thresholds": {{"{threshold}": {shortfall.has}}}.' if threshold else ""
        message = f"{'each of ' * bool(short[1:])}{numbered(short)} {shortfall.message}"
        finding = (fail if shortfall.certain else warn)(
            message, within_reach(host.snapshot, fix, ask_provider("check the links")) + allow
        )
        yield blocked(cause) if cause and threshold != "pcie_lanes" else finding
    faulty = [gpu for short in found.values() for gpu in short]
    yield from rest_of_gpus(host, ["pcie_lanes", "nvlinks"], faulty, "no link falls short")
