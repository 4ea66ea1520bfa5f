"""The GPUs of a host together, and the hosts of a group."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from gpufleet.agent.protocol.results import HostRank, Ranks
from gpufleet.agent.trials import collective
from gpufleet.plan.model import HostPlan
from gpufleet.services.base import Label, Trial, trial
from gpufleet.snapshot.hardware import Gpu, numbered
from gpufleet.validation import Finding, Host, blocked, check, fail, ok, skip, unknown
from gpufleet.validation.deep import (
    GPU_SECONDS,
    STAGES,
    emptiest_gpu,
    free_ports,
    has_room,
    rank_fault,
    torch_interpreter,
)

WITHIN_HOST = Label[Ranks]("all-reduce within")
ACROSS_HOSTS = Label[HostRank]("all-reduce")
FIX_LINK = "Open all TCP ports between the group's hosts, since NCCL and gloo choose their own, and check the routes."
FIX_WITHIN = (
    "Run a job with NCCL_DEBUG=INFO. Check the room in /dev/shm and, beside NVSwitches, Fabric Manager. If it works "
    "with NCCL_P2P_DISABLE=1, turn off ACS and the IOMMU."
)


def _identical_gpus(host: HostPlan) -> list[list[Gpu]]:
    """Each kind of which the host has several."""
    kinds = defaultdict(list)
    for gpu in (gpu for gpu in host.compute_gpus if gpu.usable):
        kinds[gpu.name].append(gpu)
    return [gpus for gpus in kinds.values() if len(gpus) > 1]


def _trials_within(host: HostPlan) -> Iterator[Trial]:
    for gpus in _identical_gpus(host):
        uuids = [gpu.uuid for gpu in gpus if has_room(gpu)]
        if len(uuids) > 1 and (runtime := torch_interpreter(host)):
            all_reduce = trial(collective.within_host, host.host.name, WITHIN_HOST.of(gpus[0].name))
            yield all_reduce(runtime=runtime, uuids=uuids, timeout=GPU_SECONDS)


def _trials_across(hosts: list[HostPlan], timeout: float) -> Iterator[Trial]:
    """One rank a host. NCCL does not work with gloo, nor across its own versions, so only identical hosts join."""
    worlds = defaultdict(list)
    for host in hosts:
        runtime, torch, gpu = torch_interpreter(host), host.runtime.torch, emptiest_gpu(host)
        if runtime and torch and host.ip and (gpu or not host.on_gpus):
            worlds[host.on_gpus, torch.version].append((host, host.ip, runtime, gpu))
    for ranks in (ranks for ranks in worlds.values() if len(ranks) > 1):
        ports = free_ports([host for host, *_ in ranks], 2)
        names, addresses = tuple(host.host.name for host, *_ in ranks), [ip for _, ip, *_ in ranks]
        for rank, (host, _, runtime, gpu) in enumerate(ranks):
            yield trial(collective.all_reduce, host.host.name, ACROSS_HOSTS, with_hosts=names)(
                runtime=runtime,
                rank=rank,
                addresses=addresses,
                ports=ports,
                uuid=gpu.uuid if gpu else None,
                env=host.collective_env,
                timeout=int(2 * timeout) + collective.SPARE_SECONDS,
            )


def _cut_links(results: Mapping[str, HostRank]) -> tuple[str, str, str] | None:
    """The host with the most broken links. Of the two ends of one link, the one that more calls fail to reach."""
    names = list(results)
    calls = [(name, names[rank]) for name, result in results.items() for rank in result["unreached"]]
    calls = [call for call in calls if results[call[1]]["stage"] != "sum"]  # which has stopped listening
    if not calls:
        return None
    links = {frozenset(call) for call in calls}
    ends, called = Counter(name for link in links for name in link), Counter(callee for _, callee in calls)
    culprit = max(reversed(names), key=lambda name: (ends[name], called[name]))
    peers = [name for name in names if frozenset((name, culprit)) in links]
    more = f"; {len(links) - len(peers)} more links are broken" if len(links) > len(peers) else ""
    return culprit, f"the link between {culprit} and {', '.join(peers)} is broken{more}", FIX_LINK


def _verdict(results: Mapping[str, HostRank]) -> tuple[str, str, str] | None:
    """Who holds it up, why, and the fix."""
    for name, result in results.items():
        if result["error"]:
            return name, result["error"], "Check the host's address, and that its torch starts."
    failed = {name: result for name, result in results.items() if result["fault"]}
    if not failed:
        return None
    first = min(failed, key=lambda name: STAGES.index(failed[name]["stage"]))
    stage, fault = failed[first]["stage"], failed[first]["fault"] or ""
    if stage == "start":
        return first, f"it did not get as far as joining: {fault}", "Check its load, its torch and its GPUs."
    if stage == "sum":
        return first, fault, "Check the group's network cards, cables and GPUs."
    alone = sum(result["stage"] == stage for result in failed.values()) < len(results)
    where = f"it is stuck at the {stage}" if alone else f"every host is stuck at the {stage}, though TCP gets through"
    fix = f"{FIX_LINK} Check the MTU too, and for NCCL the NCCL_SOCKET_IFNAME in /etc/nccl.conf."
    return _cut_links(results) or (first, f"{where}: {fault}", fix)


def _within_host(host: Host, like: list[Gpu]) -> Finding:
    """gpu.compute tells of those that are left out."""
    gpus = list(filter(has_room, like))
    if len(gpus) < 2:
        return unknown(f"no two of {numbered(like)} have room for a rank", "Stop what runs there, and validate again.")
    result = host.result(host.name, WITHIN_HOST.of(like[0].name))
    what = f"an all-reduce of {numbered(gpus)} over NCCL"
    fault = result["error"] or rank_fault(gpus, result["ranks"])
    if not fault:
        return ok(f"{what} gave the right sum")
    cause = next(filter(None, (host.fault(service, "gpu.p2p") for service in host.plan.services)), None)
    return blocked(cause) if cause else fail(f"{what} fails: {fault}", FIX_WITHIN)


def _across_hosts(host: Host) -> Iterator[Finding]:
    request = host.trial(ACROSS_HOSTS)
    if request is None and host.plan.on_gpus and not any(map(has_room, host.plan.compute_gpus)):
        yield unknown("no GPU has room for a rank", fix="Stop a service, and validate again.")
    elif request is None and host.plan.ip is None:
        yield skip("the host has no address at which other hosts could join it")
    elif request is None:
        yield skip("no other host of its group can join it with the same torch and device")
    elif cause := next(
        filter(None, (host.fault(name, "host.reachable", "gpu.compute") for name in request.with_hosts)), None
    ):
        yield blocked(cause)
    else:
        what = f"an all-reduce of {len(request.with_hosts)} hosts over {'NCCL' if host.plan.on_gpus else 'gloo'}"
        verdict = _verdict({name: host.result(name, ACROSS_HOSTS) for name in request.with_hosts})
        if verdict is None:
            yield ok(f"{what} gave the right sum")
        elif verdict[0] == host.name:
            yield fail(f"{host.name} holds up {what}: {verdict[1]}", verdict[2])
        else:
            cause = host.fault(verdict[0], "network.collective")
            yield blocked(cause) if cause else unknown(f"{verdict[0]} holds up {what}")


@check(
    "network.collective",
    needs=["stack.packages", "gpu.compute"],
    deep=True,
    trials=_trials_within,
    joint_trials=_trials_across,
)
def all_reduce_sums(host: Host) -> Iterator[Finding]:
    """An all-reduce among the host's GPUs, and one across the group, give the right sum in time.

    See [the all-reduce](checks.md#the-all-reduce).
    """
    for like in _identical_gpus(host.plan) if host.plan.runtime.torch else []:
        yield _within_host(host, like)
    yield from _across_hosts(host)
