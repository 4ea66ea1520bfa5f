"""Holding each rate against like GPUs in the host and the fleet, its own last acceptance, and a floor."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from statistics import median

from gpufleet.agent.protocol.load import BurnIn
from gpufleet.plan.model import HostPlan, Plan
from gpufleet.snapshot.hardware import Gpu
from gpufleet.snapshot.platform import fabric_ports
from gpufleet.snapshot.records import Rate
from gpufleet.validation.links import pcie_shortfall
from gpufleet.validation.load import causes, floors
from gpufleet.validation.load.outcome import BANDWIDTH, BURN, NETWORK, SPEED, TCP, Comparison, HostLoad, Load, Reference
from gpufleet.validation.load.pairing import Standing
from gpufleet.validation.topology import device_of, way_of_gpus

ACROSS = "all_reduce_across"
OF_THE_GPU_ALONE = ("matmul", "memory_copy")

Key = tuple[str, str, str]


def _key(rate: Rate) -> Key:
    """Another torch brings other kernels. Another driver is no reason to be slower."""
    return rate.name, rate.like, rate.software.partition(",")[0]


def _by_key(rates: Iterable[Rate]) -> dict[Key, list[Rate]]:
    found = defaultdict(list)
    for rate in rates:
        found[_key(rate)].append(rate)
    return found


def _software(host: HostPlan, load: HostLoad) -> str:
    assert host.snapshot
    torch = host.runtime.torch
    where = " on simulated GPUs" * load.is_simulated
    return f"torch {torch and torch.version}{where}, driver {host.snapshot.driver.version}"


def _model(gpu: Gpu) -> str:
    """Boards of one name come with different power limits."""
    return f"{gpu.name}, {gpu.total_mib / 1024:.0f} GiB" + (f", {gpu.power_limits[1]} W" if gpu.power_limits else "")


def _like(name: str, gpus: tuple[Gpu, ...], host: HostPlan, load: HostLoad) -> str:
    """Copies also depend on the machine around the GPUs, and on the way between them."""
    assert host.snapshot
    parts = sorted({_model(gpu) for gpu in gpus})
    if not name.startswith(OF_THE_GPU_ALONE):
        system, nvlinked = (load.machine["system"], load.machine["nvlinked"]) if load.machine else ({}, {})
        parts += [f"{len(gpus)} in {system.get('Model', '')}, {system.get('CPU', '')}"]
        parts += sorted({way_of_gpus(one, gpus[0], host.snapshot, nvlinked) for one in gpus[1:]})
        if host.host.settings.thresholds.pcie_lanes is not None:  # then the slots may differ by design
            parts += sorted({f"x{gpu.pcie_lanes[0]}" for gpu in gpus if gpu.pcie_lanes})
    return "; ".join(parts)


def _timings(burn: BurnIn) -> Iterator[tuple[str, str, list[str], float]]:
    """Yield the check, the name, the GPUs and the value of each rate. One with a wrong result says nothing."""
    for uuid, run in [*burn["alone"].items(), *burn["together"].items()]:
        for name, timed in run.get("rates", {}).items():
            check = BURN if name == "matmul_sustained" else SPEED if name.startswith("matmul") else BANDWIDTH
            if not timed["fault"]:
                yield check, name, [uuid], timed["rate"]
    for pair in (pair for pair in burn["pairs"].get("pairs", []) if not pair["fault"]):
        yield BANDWIDTH, "peer_copy", [burn["paired"][pair["source"]], burn["paired"][pair["target"]]], pair["rate"]
    for reduction in burn["reductions"]:
        if reduction["ranks"] and not any(rank["fault"] for rank in reduction["ranks"]):
            yield BANDWIDTH, "all_reduce", reduction["uuids"], reduction["ranks"][0]["rate"]


def _of_gpus(host: HostPlan, load: HostLoad) -> Iterator[Comparison]:
    by_uuid = {gpu.uuid: gpu for gpu in host.snapshot.driver.gpus} if host.snapshot else {}
    for check, name, uuids, value in _timings(load.gpus) if load.gpus else ():
        gpus = tuple(by_uuid[uuid] for uuid in uuids)
        like, software = _like(name, gpus, host, load), _software(host, load)
        yield Comparison(
            check, Rate(name=name, value=value, subject=" ".join(uuids), like=like, software=software), gpus, ()
        )


class Yardstick:
    """The references for one host. `fleet` has the median of each host that has such a rate."""

    def __init__(self, host: HostPlan, load: HostLoad, last: list[Rate], fleet: Mapping[Key, dict[str, float]]) -> None:
        assert host.snapshot
        self.host, self.snapshot, self.load, self.fleet = host, host.snapshot, load, fleet
        self.thresholds = host.host.settings.thresholds
        self.last = {(rate.name, rate.subject): rate for rate in last}

    def _peers(self, rate: Rate, siblings: list[float], shares: tuple[float, float]) -> Iterator[Reference]:
        others = [value for name, value in self.fleet.get(_key(rate), {}).items() if name != self.host.host.name]
        warn, fail = (1 - share for share in shares)
        if siblings:
            value = median(siblings)
            yield Reference("host", value, "the median of its like in the host", warn * value, fail * value)
        if others:
            value, hosts = median(others), f"{len(others)} other host{'s' * (len(others) > 1)}"
            yield Reference("fleet", value, f"the median of its like on {hosts}", warn * value, fail * value)
        if (last := self.last.get((rate.name, rate.subject))) and last.like == rate.like:
            is_same = last.software == rate.software
            text = "its last acceptance" + f" with {last.software}" * (not is_same)
            yield Reference("last", last.value, text, warn * last.value, fail * last.value * is_same)

    def _floor(self, published: floors.Published | None) -> Iterator[Reference]:
        if published and self.thresholds.floor_share and not self.load.is_simulated:
            value = published.value * self.thresholds.floor_share
            text = f"the floor ({self.thresholds.floor_share:.0%} of {published.value:g} in {published.source})"
            yield Reference("floor", value, text, value, value * published.is_firm, published.source)

    def _may_be_by_design(self, one: Comparison, siblings: list[float]) -> bool:
        """A desktop's slots differ. A virtual machine may hide that half of its GPUs are on the other socket."""
        is_over_nvlink = len(one.gpus) > 1 and all(gpu.on_nvswitch for gpu in one.gpus)
        if one.rate.name.startswith(OF_THE_GPU_ALONE) or is_over_nvlink:
            return False
        lanes = [pcie_shortfall(gpu, self.host.own_gpus, self.thresholds.pcie_lanes) for gpu in one.gpus]
        is_hidden = self.snapshot.platform.virtual and device_of(one.gpus[0], self.snapshot).numa_node is None
        as_slow = sum(value <= (1 - self.thresholds.slow_warn_share) * max(siblings) for value in siblings)
        is_one_of_many = as_slow > 0 and 3 * (as_slow + 1) > len(siblings) + 1
        return any(short and not short.certain for short in lanes) or (is_hidden and is_one_of_many)

    def of_gpus(self, own: list[Comparison]) -> Iterator[Comparison]:
        """A rate is not among its own peers: of two GPUs, the slower would pull their median halfway down."""
        burn, shares = self.load.gpus, (self.thresholds.slow_warn_share, self.thresholds.slow_fail_share)
        alike = _by_key(one.rate for one in own)
        for one in own:
            assert burn
            siblings = [rate.value for rate in alike[_key(one.rate)] if rate is not one.rate]
            link = burn["sensors"][one.gpus[0].uuid]["generation"] if one.gpus[0].uuid in burn["sensors"] else None
            floor = self._floor(floors.published(one.rate.name, one.gpus, link[1] if link else None))
            peers = self._peers(one.rate, siblings, shares)
            if self._may_be_by_design(one, siblings):
                peers = (peer if peer.kind == "last" else replace(peer, fail_below=0) for peer in peers)
            judged = replace(one, references=(*peers, *floor))
            found = causes.of_gpu_rate(one.rate.name, one.gpus, self.snapshot, burn) if judged.worst else ()
            yield replace(judged, causes=tuple(found))

    def of_network(self) -> Iterator[Comparison]:
        name, gpus = self.host.host.name, self.host.compute_gpus
        standing = Standing(self.load.pairs, self.thresholds)
        if not standing.hosts.get(name):
            return
        best = max((pair for pair in self.load.pairs if name in pair.hosts), key=lambda pair: pair.rate)
        transport, shares = best.transports.get(name, ""), (standing.warn_share, standing.fail_share)
        like = "; ".join([*sorted({_model(gpu) for gpu in gpus}), f"{len(gpus)} over {transport}"])
        rate = Rate(name=ACROSS, value=best.rate, subject="", like=like, software=_software(self.host, self.load))
        references = list(self._peers(rate, [], shares))
        if len(standing.hosts) > 2:  # two have only the one rate that they share
            warn, fail = (standing.usual * (1 - share) for share in shares)
            live = Reference("fleet", standing.usual, f"the median of {len(standing.hosts)} hosts", warn, fail)
            references = [live, *(one for one in references if one.kind != "fleet")]
        rails = sorted((port.gbps for port in fabric_ports(self.snapshot.rdma)), reverse=True)[: len(gpus)]
        references += self._floor(floors.of_links(sum(rails)) if rails and transport not in TCP else None)
        judged = Comparison(NETWORK, rate, (), tuple(references))
        if transport in TCP:
            found = causes.of_tcp(self.host, self.load.machine, best.rate)
        else:
            found = causes.of_rdma(self.snapshot, gpus, best.gpudirect.get(name))
        yield replace(judged, causes=tuple(found if judged.worst else ()))


def judge(minutes: float, loads: dict[str, HostLoad], plan: Plan, accepted: Mapping[str, list[Rate]]) -> Load:
    """`accepted` has the rates of hosts' last acceptances. They stand in for those that were not measured now."""
    measured = {name: list(_of_gpus(plan[name], load)) for name, load in loads.items()}
    fleet: dict[Key, dict[str, float]] = defaultdict(dict)
    for rates in (accepted, {name: [one.rate for one in own] for name, own in measured.items()}):
        for name, own in rates.items():
            for key, alike in _by_key(own).items():
                fleet[key][name] = median(rate.value for rate in alike)
    comparisons = {}
    for name, load in loads.items():
        yardstick = Yardstick(plan[name], load, accepted.get(name, []), fleet)
        comparisons[name] = [*yardstick.of_gpus(measured[name]), *yardstick.of_network()]
    return Load(minutes, loads, comparisons)
