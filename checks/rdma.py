"""InfiniBand and RoCE."""

from collections import Counter
from collections.abc import Iterator
from statistics import median_low

from gpufleet.snapshot.platform import RdmaPort, fabric_ports
from gpufleet.validation import Finding, Host, Measurement, check, fail, ok, skip, warn
from gpufleet.validation.counters import Rises
from gpufleet.validation.findings import untested
from gpufleet.validation.gpus import examined_gpus
from gpufleet.validation.topology import lacks_peer_memory, redirecting_bridges

RDMA = "network.rdma"
CABLE = "Reseat or replace its cable and transceivers, and check the switch's port."
# InfiniBand's counters stop at their highest value. Those of four bits are left out: 15 in a lifetime proves nothing.
HIGHEST = {"link_downed": 255, "link_error_recovery": 255, "symbol_error": 65535, "port_rcv_errors": 65535}
# NVSentinel's rules: the rise in an hour that is still no fault, and whether more is a failure.
ALLOWED = {
    "link_downed": (0, True),
    "local_link_integrity_errors": (0, True),
    "excessive_buffer_overrun_errors": (0, True),
    "symbol_error": (120, True),
    "link_error_recovery": (5 * 60, False),
    "port_rcv_errors": (10 * 3600, False),
}
# Azure's health checks fail a link at as many flaps in a day.
FLAPS = 5


def _is_like(port: RdmaPort, other: RdmaPort) -> bool:
    return (port.board, port.link_layer) == (other.board, other.link_layer)


def _down(port: RdmaPort, like: list[RdmaPort], rises: Rises, gpus: int) -> Finding | None:
    """None for a port that is not in use."""
    state = f"{port.name} is {port.state} ({port.physical_state})"
    has_link = port.physical_state == "LinkUp" and port.link_layer == "InfiniBand"
    fix = "Start a subnet manager on its fabric." if has_link else CABLE
    if port.name in rises.by_device:
        return fail(f"{state}, and was up at an earlier validation", fix)
    if port.has_traffic or (port.errors.get("link_downed") and port.physical_state != "Disabled"):
        return fail(f"{state}, and has been in use", f"{fix} If it is retired, a reboot resets its counters.")
    cards, up = {other.card for other in like}, Counter(other.card for other in like if other.is_up)
    is_odd = 2 * sum(count > up[port.card] for count in up.values()) > len(cards)
    if is_odd and len(cards) == gpus:
        return fail(f"{state}, though each GPU has one such adapter, and most are up", fix)
    if has_link or (is_odd and port.physical_state != "Disabled"):
        return warn(f"{state}, and has never been in use", f"{fix} If it is spare, disable it.")
    return None


def _slow(port: RdmaPort, like: list[RdmaPort], expected: float | None) -> Iterator[Finding]:
    """One slow port stands out. Several may well be on another network, such as the storage's."""
    rates = [other.gbps for other in like if other.is_up]
    faster = [rate for rate in rates if rate > port.gbps]
    if expected is None and faster and 2 * len(faster) >= len(rates):
        finding = fail if len(faster) == len(rates) - 1 and len(faster) > 1 else warn
        allow = f' If it is by design, set "thresholds": {{"rdma_gbps": {port.gbps:g}}}.'
        yield finding(f"{port.name} runs at {port.gbps:g} Gb/s, and its siblings at {min(faster):g}", CABLE + allow)


def _errors(port: RdmaPort, like: list[RdmaPort], rises: Rises) -> Iterator[Finding]:
    reset = f"{CABLE} Then reset its counters: perfquery -R -C {port.device} -P {port.port}"
    full = [name for name, highest in HIGHEST.items() if port.errors.get(name) == highest]
    downs = port.errors.get("link_downed", 0)
    usual = median_low([other.errors.get("link_downed", 0) for other in like if other.is_up])
    if full:
        what = "flaps" if "link_downed" in full else "has errors"
        counts = " and ".join(f"{name} is saturated at {HIGHEST[name]}" for name in full)
        yield fail(f"{port.name} {what}: {counts}, so further ones do not show", reset)
    elif downs >= usual + FLAPS:
        yield warn(f"{port.name} has gone down {downs} times, and its siblings {usual}", reset)
    for name, rise in rises.by_device.get(port.name, {}).items():
        allowed, is_fatal = ALLOWED.get(name, (0, False))
        if name not in full and rise > allowed * max(rises.seconds, 600) / 3600:
            yield (fail if is_fatal else warn)(f"{port.name}: {name} has risen by {rise} {rises.span}", CABLE)


def _faults_of(port: RdmaPort, ports: list[RdmaPort], host: Host) -> Iterator[Finding]:
    like, rises = [other for other in ports if _is_like(port, other)], host.rises(RDMA)
    if port.is_up:
        yield from _slow(port, like, host.thresholds.rdma_gbps)
        yield from _errors(port, like, rises)
    elif down := _down(port, like, rises, len(examined_gpus(host))):
        yield down


def _against_the_order(host: Host) -> Iterator[Finding]:
    wanted, gbps, up = host.thresholds.rdma_ports, host.thresholds.rdma_gbps, fabric_ports(host.snapshot.rdma)
    slow = [port for port in up if gbps and port.gbps < gbps]
    if slow and (wanted is None or len(up) - len(slow) < wanted):
        rates = ", ".join(f"{port.name} runs at {port.gbps:g}" for port in slow)
        yield fail(f"the inventory expects {gbps:g} Gb/s, but {rates}", CABLE)
    if wanted and len(up) < wanted:
        fix = "Check the adapters, their driver and their cables."
        yield fail(f"{len(up)} RDMA ports are up for jobs, but the inventory expects {wanted}", fix)


@check(RDMA, reads=["rdma"])
def ports_are_up_and_quiet(host: Host) -> Iterator[Finding]:
    """InfiniBand and RoCE ports are up, as fast as their siblings, and no error counter rises or is saturated.

    Unused and management ports are no fault. See [RDMA ports](machine.md#rdma-ports).
    """
    every, rises = host.snapshot.rdma, host.rises(RDMA)
    ports = [port for port in every if not port.role]
    faults = {port.name: list(_faults_of(port, ports, host)) for port in ports}
    found = [*(one for own in faults.values() for one in own), *_against_the_order(host)]
    for name in sorted(rises.by_device.keys() - {port.name for port in every}):
        found.append(fail(f"{name} is gone, and was up at an earlier validation", "Read the kernel log for its cause."))
    yield from found
    aside = [f"{port.name} is {port.role}" for port in every if port.role]
    aside += [f"{port.name} is unused" for port in ports if not port.is_up and not faults[port.name]]
    if well := [port for port in ports if port.is_up and not faults[port.name]]:
        quiet = "no error counter has risen" if rises.seconds else "a rise of errors shows from the next validation"
        rates = [Measurement("rate", port.gbps, "Gb/s", {"port": port.name}) for port in well]
        yield ok("; ".join([f"up: {', '.join(port.name for port in well)}", quiet, *aside]), measurements=rates)
    elif not found:
        yield skip("; ".join(["no RDMA port is up for jobs", *aside]) if every else "the host has no RDMA port")


@check("network.gpudirect", reads=["rdma", "pci", "platform", "driver"])
def adapters_reach_gpus(host: Host) -> Iterator[Finding]:
    """RDMA adapters can reach the GPUs' memory: by nvidia-peermem or DMA-BUF, and with no ACS in the way.

    A fault is a warning, since NCCL then takes a slower way. See [GPUDirect](machine.md#gpudirect).
    """
    snapshot, gpus = host.snapshot, [gpu for gpu in examined_gpus(host) if not gpu.error]
    adapters = [port.pci for port in fabric_ports(snapshot.rdma) if port.pci]
    if not gpus or not adapters:
        yield skip("the host has no GPU with an RDMA adapter that is up for jobs")
        return
    causes = [lacks_peer_memory(snapshot), redirecting_bridges(snapshot, gpus, adapters)]
    yield from (warn(cause.message, cause.fix) for cause in causes if cause)
    is_own_bus = not snapshot.platform.virtual and not snapshot.nvidia.in_container
    if is_own_bus and any(device.redirects is None for device in snapshot.pci.values()):
        yield untested("only root may read whether ACS is on", 'Validate with "_sudo": True.')
    elif not any(causes):
        acs = "ACS is off on their switches" if is_own_bus else "ACS is for the machine's provider to set"
        yield ok(f"adapters reach the GPUs by {snapshot.platform.peer_memory}; {acs}")
