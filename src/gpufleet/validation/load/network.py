"""Timing all-reduces between pairs of hosts."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from gpufleet.agent.protocol.load import Reduction
from gpufleet.agent.trials import collective
from gpufleet.agent.trials.load import REDUCED_BYTES, window_for
from gpufleet.plan.model import HostPlan
from gpufleet.transport.remote import Remote, on_each
from gpufleet.validation.deep import STAGES, free_ports, torch_interpreter
from gpufleet.validation.load.gpus import say
from gpufleet.validation.load.outcome import HostLoad, Omission, Pair
from gpufleet.validation.load.pairing import Link, rounds

TIMING_SECONDS = 60


def kind_of(host: HostPlan) -> Hashable:
    """NCCL does not work across its own versions, and only like hosts have like rates."""
    torch = host.runtime.torch
    return torch and torch.version, tuple(gpu.name for gpu in host.compute_gpus)


def _pair(link: Link, number: int, results: Mapping[str, Reduction]) -> Pair:
    """A rank that has ended is the cause of the others' waiting."""
    ranks = [(name, rank) for name in link for rank in results[name].get("ranks", [])]
    failed = sorted(
        ((name, rank) for name, rank in ranks if rank["fault"]),
        key=lambda one: (one[1]["stuck"], STAGES.index(one[1]["stage"])),
    )
    faults = [f"on {name}: {error}" for name in link if (error := results[name].get("error"))]
    faults += [f"on {name}, at the {rank['stage']}: {rank['fault']}" for name, rank in failed]
    return Pair(
        hosts=link,
        round=number,
        rate=0 if faults else ranks[0][1]["rate"],
        fault=faults[0] if faults else None,
        is_corrupt=any(rank["stage"] == "sum" for _, rank in failed),
        transports={name: found for name in link if (found := results[name].get("transport"))},
        gpudirect={name: direct for name in link if (direct := results[name].get("gpudirect")) is not None},
    )


def _round(
    links: Sequence[Link], hosts: Mapping[str, HostPlan], remotes: Mapping[str, Remote], window: float, timeout: float
) -> dict[str, Reduction]:
    leaders = {name: hosts[link[0]] for link in links for name in link}

    def join(name: str) -> Reduction:
        host, leader, runtime = hosts[name], leaders[name], torch_interpreter(hosts[name])
        assert runtime and leader.ip
        seconds, uuids = 2 * timeout + TIMING_SECONDS, [gpu.uuid for gpu in host.compute_gpus]
        meeting = leader.ip, free_ports([leader], 1)[0]
        take_part = remotes[name].call(collective.timed_pair, seconds + timeout)
        return take_part(runtime, uuids, meeting, leader is host, host.collective_env, REDUCED_BYTES, window, seconds)

    results, failures = on_each(leaders, join)
    return results | {name: {"error": failure.message, "ranks": []} for name, failure in failures.items()}


def load_network(
    hosts: Iterable[tuple[Hashable, HostPlan]],
    remotes: Mapping[str, Remote],
    loads: dict[str, HostLoad],
    timeout: float,
) -> None:
    """Like hosts of one group are tried together. Add what they find to `loads`, which peers are not in."""
    worlds: dict[Hashable, dict[str, HostPlan]] = defaultdict(dict)
    for group, host in hosts:
        worlds[group, kind_of(host)][host.host.name] = host
    for world in worlds.values():
        own = [loads[name] for name in world if name in loads]
        if len(world) < 2:
            for load in own:
                load.no_pairs = Omission(
                    reason="no idle host with the same GPUs and torch can join it", is_expected=True
                )
            continue
        pairs: list[Pair] = []
        thresholds = next(iter(world.values())).host.settings.thresholds
        for number, links in enumerate(rounds(list(world), pairs, thresholds), 1):
            named = ", ".join(map(" with ".join, links)) if len(links) < 5 else f"{len(links)} pairs"
            say(f"all-reduce between hosts, round {number}: {named}")
            results = _round(links, world, remotes, window_for(60 * own[0].minutes), timeout)
            pairs += [_pair(link, number, results) for link in links]
        for load in own:
            load.pairs = pairs
