"""The network between hosts, under load."""

from collections.abc import Iterator

from gpufleet.snapshot.platform import fabric_ports
from gpufleet.validation import Finding, Host, Measurement, blocked, check, fail, skip, unknown, warn
from gpufleet.validation.load.outcome import NETWORK, Pair, figure
from gpufleet.validation.load.pairing import Standing
from gpufleet.validation.load.wording import slow_finding, well_finding

FIX_HOST = "Check its network cards, their cables and switch ports, and any traffic shaping: tc qdisc show"
FIX_LINK = "Check the switches, the routes and the firewalls between the two."
FIX_FALLBACK = (
    "Install rdma-core, and see that the services' user may open /dev/infiniband. Look for NCCL_IB_DISABLE, NCCL_NET "
    "and NCCL_IB_HCA in /etc/nccl.conf."
)


def _fallback(host: Host, own: list[Pair]) -> Finding | None:
    ports = fabric_ports(host.snapshot.rdma)
    if not ports or not any(pair.transports.get(host.name) == "Socket" for pair in own):
        return None
    # A common Ethernet adapter has a RoCE port, whether or not its network is set up for that.
    is_infiniband = ports[0].link_layer == "InfiniBand"
    message = f"NCCL fell back to TCP, though {ports[0].name} is up on {'InfiniBand' if is_infiniband else 'RoCE'}"
    return (fail if is_infiniband else warn)(message, FIX_FALLBACK)


def _broken(host: Host, own: list[Pair], standing: Standing) -> Finding:
    """For a host with which no all-reduce has ended well."""
    partners = standing.partners(host.name)
    is_second_of_two = len(standing.hosts) == 2 and partners[0] in host.load.hosts and partners[0] < host.name
    if is_second_of_two and (cause := host.fault(partners[0], NETWORK)):
        return blocked(cause)
    fault = next(pair.fault for pair in own if pair.fault)
    return fail(f"no all-reduce with {' or '.join(partners)} ends well: {fault}", f"{FIX_HOST} {FIX_LINK}")


def _links(host: Host, standing: Standing) -> Iterator[Finding]:
    """A link is the fault of its first end that is under test."""
    for link in (link for link in standing.slow_links if host.name in link):
        if link[0] != host.name and link[0] in host.load.hosts and (cause := host.fault(link[0], NETWORK)):
            yield blocked(cause)
            continue
        rate, between = standing.links[link], f"the link between {link[0]} and {link[1]}"
        if not rate:
            yield fail(f"{between} fails: {next(one.fault for one in standing.tries[link] if one.fault)}", FIX_LINK)
            continue
        finding = fail if rate <= standing.usual * (1 - standing.fail_share) else warn
        below = f"{1 - rate / standing.usual:.0%} below the median of the hosts, {figure(standing.usual)}"
        yield finding(
            f"{between} is slow: {figure(rate)} GB/s, {below}; each is fast with others",
            FIX_LINK,
            measurements=[Measurement("all_reduce_link", rate, "GB/s", {"link": " ".join(link)})],
        )


@check(NETWORK, needs=["stack.packages"], load=True)
def collectives_are_fast(host: Host) -> Iterator[Finding]:
    """An all-reduce with another host, with a rank for each GPU, is right and as fast as between the others.

    It fails if NCCL takes TCP on a host with InfiniBand. See [across hosts](burn-in.md#across-hosts).
    """
    load = host.load.hosts.get(host.name)
    if load is None:
        yield unknown("not tested: the host was silent")
        return
    if load.no_pairs:
        is_moot = not host.plan.on_gpus and (host.plan.runtime.torch is None or len(host.fleet) == 1)
        yield skip("the host runs no collectives") if is_moot else load.no_pairs.finding("not tested: ")
        return
    standing, own = Standing(load.pairs, host.thresholds), [pair for pair in load.pairs if host.name in pair.hosts]
    comparison = next((one for one in host.load.comparisons[host.name] if one.check == NETWORK), None)
    fallback = _fallback(host, own)
    yield from filter(None, [fallback])
    if fallback and fallback.status == "fail":
        return
    if comparison is None:
        yield _broken(host, own, standing)
        return
    best = max(own, key=lambda pair: pair.rate)
    transport = best.transports.get(host.name, "a network that its log does not name")
    over = f"{'NCCL over ' * host.plan.on_gpus}{transport}{' with GPUDirect' * best.gpudirect.get(host.name, False)}"
    partners, rounds = ", ".join(standing.partners(host.name)), load.pairs[-1].round
    tried = f"{over}, with {partners}; {len(standing.hosts)} hosts took {rounds} round{'s' * (rounds > 1)}"
    if comparison.worst:
        subject = host.name if len(standing.hosts) > 2 else f"{host.name}, {partners} or their link"
        yield slow_finding(f"{subject} ({tried})", [comparison], FIX_HOST)
    else:
        sums = "with its best partner, " * any(pair.fault for pair in own)
        yield well_finding([comparison], f"{sums}the sums are right: {tried}")
    yield from _links(host, standing)
