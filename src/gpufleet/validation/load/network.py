"""Timing all-reduces between pairs of hosts."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from gpufleet.agent.burn_in import stages
from gpufleet.agent.protocol.load import Reduction
from gpufleet.plan.model import HostPlan
from gpufleet.transport.remote import Remote, on_each
from gpufleet.validation.deep import blame_order, free_ports, torch_interpreter
from gpufleet.validation.load.gpus import as_loaded, say
from gpufleet.validation.load.idle import FREE_IT
from gpufleet.validation.load.outcome import HostLoad, Omission, Pair
from gpufleet.validation.load.pairing import Link, rounds

TIMING_SECONDS = 60
ALONE = Omission(reason="no idle host with the same GPUs and torch can join it", is_expected=True)


def kind_of(host: HostPlan) -> Hashable:
    """NCCL does not work across its own versions, and only like hosts have like rates."""
    torch = host.runtime.torch
    return torch and torch.version, tuple(gpu.name for gpu in host.compute_gpus)


def _pair(link: Link, number: int, results: Mapping[str, Reduction]) -> Pair:
    ranks = [(name, rank) for name in link for rank in results[name].get("ranks", [])]
    failed = sorted(((name, rank) for name, rank in ranks if rank["fault"]), key=lambda one: blame_order(one[1]))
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
    links: Sequence[Link], hosts: Mapping[str, HostPlan], remotes: Mapping[str, Remote], minutes: float, timeout: float
) -> dict[str, Reduction]:
    leaders = {name: hosts[link[0]] for link in links for name in link}

    def join(name: str) -> Reduction:
        host, leader, runtime = hosts[name], leaders[name], torch_interpreter(hosts[name])
        assert runtime and leader.ip
        seconds, gpus = 2 * timeout + TIMING_SECONDS, list(map(as_loaded, host.compute_gpus))
        meeting = leader.ip, free_ports([leader], 1)[0]
        take_part = remotes[name].call(stages.across, seconds + timeout + stages.NVML_SECONDS)
        return take_part(runtime, gpus, meeting, leader is host, host.collective_env, 60 * minutes, seconds)

    results, failures = on_each(leaders, join)
    return results | {name: {"error": failure.message, "ranks": []} for name, failure in failures.items()}


def _drops_out(result: Reduction, is_peer: bool) -> bool:
    """That a peer does not even start says nothing of the host under test."""
    has_failed = result.get("error") or any(rank["stage"] == "start" for rank in result["ranks"])
    return "taken" in result or bool(is_peer and has_failed)


def _try(world: dict[str, HostPlan], remotes: Mapping[str, Remote], loads: dict[str, HostLoad], timeout: float) -> None:
    """If a host drops out, the others begin anew."""
    own = [loads[name] for name in world if name in loads]
    pairs: list[Pair] = []
    if len(world) < 2 or not own:
        for one in own:
            one.no_pairs = ALONE
        return
    for number, links in enumerate(rounds(list(world), pairs, next(iter(world.values())).host.settings.thresholds), 1):
        named = ", ".join(map(" with ".join, links)) if len(links) < 5 else f"{len(links)} pairs"
        say(f"all-reduce between hosts, round {number}: {named}")
        results = _round(links, world, remotes, own[0].minutes, timeout)
        if out := {name for name, result in results.items() if _drops_out(result, name not in loads)}:
            say(f"{', '.join(sorted(out))} cannot take part")
            for name in out & loads.keys():
                loads[name].no_pairs = Omission(reason=results[name]["taken"], fix=FREE_IT)
            _try({name: host for name, host in world.items() if name not in out}, remotes, loads, timeout)
            return
        pairs += [_pair(link, number, results) for link in links]
    for one in own:
        one.pairs = pairs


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
        _try(world, remotes, loads, timeout)
