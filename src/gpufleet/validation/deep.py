"""The trials of --deep. They start torch, so they come in rounds of their own, after those of the services."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from itertools import count, islice
from typing import Any

from gpufleet.agent.trials.collective import SPARE_SECONDS
from gpufleet.plan.model import HostPlan, Plan
from gpufleet.plan.occupancy import Occupancy
from gpufleet.plan.release import choose_manager
from gpufleet.services.base import Trial
from gpufleet.services.memory import TRIAL_MIB
from gpufleet.snapshot.hardware import Gpu
from gpufleet.stacks import cuda

GPU_SECONDS = 180
BUILD_SECONDS = 900
FIRST_PORT = 28400
WITHIN_HOST = "all-reduce within"

HostTrials = dict[tuple[str, str], Trial]


def has_room(gpu: Gpu) -> bool:
    return gpu.usable and not (gpu.exclusive and gpu.processes) and gpu.free_mib >= TRIAL_MIB


def _emptiest(host: HostPlan) -> Gpu | None:
    gpus = filter(has_room, host.compute_gpus)
    return min(gpus, key=lambda gpu: (not Occupancy(host).is_healthy(gpu), -gpu.free_mib), default=None)


def _runtime(host: HostPlan) -> dict[str, Any] | None:
    """None where there is no torch to start, or the host's GPUs are not there to start it on."""
    snapshot, settings = host.snapshot, host.host.settings
    if snapshot is None or snapshot.runtime.torch is None:
        return None
    stack, proof = snapshot.stack, snapshot.runtime.proof
    if (proof and "torch" in proof.imports) or (stack and (stack.build.accelerator == "cuda") != host.on_gpus):
        return None
    folder = stack and str(snapshot.layout.stacks / stack.id)
    return {
        "python": f"{folder}/bin/python" if stack else settings.python,
        "stack": folder,
        "accelerator": "cuda" if host.on_gpus else "cpu",
        "cuda_home": settings.cuda_home,
        "user": snapshot.layout.user,
        "manager": choose_manager(host, snapshot),
    }


def _on_gpus(host: HostPlan, runtime: dict[str, Any], test: str, gpus: list[Gpu]) -> Trial:
    arguments = {"runtime": runtime, "test": test, "uuids": [gpu.uuid for gpu in gpus]}
    return Trial(host.host.name, "compute.cards", arguments, GPU_SECONDS)


def _products(host: HostPlan, runtime: dict[str, Any]) -> Iterator[tuple[str, Trial]]:
    """A process for each GPU, so that one that hangs does not hide the others."""
    for gpu in filter(has_room, host.compute_gpus):
        yield f"product {gpu.uuid}", _on_gpus(host, runtime, "product", [gpu])


def _copies(host: HostPlan, runtime: dict[str, Any]) -> Iterator[tuple[str, Trial]]:
    for service in host.services:
        if len(gpus := list(filter(has_room, service.gpus))) > 1:
            yield f"copies {service.name}", _on_gpus(host, runtime, "copy", gpus)


def _extension(host: HostPlan, runtime: dict[str, Any]) -> Iterator[tuple[str, Trial]]:
    assert host.snapshot
    toolkit, built = host.snapshot.runtime.toolkit, host.snapshot.runtime.extensions
    if host.on_gpus and not (toolkit and toolkit.version):
        return
    gpu = _emptiest(host)
    gpus = ([gpu] if gpu else host.compute_gpus[:1]) if host.on_gpus else []
    nvcc = (toolkit and toolkit.version) or "0"
    architectures = [cuda.dotted(cuda.target(one.capability, nvcc) or one.capability) for one in gpus]
    usual = ["fused_adam", "cpu_adam"] if host.on_gpus else ["cpu_adam"]
    op = next((op for op in usual if built and op in built.ops), usual[0])
    arguments = {"runtime": runtime, "op": op, "uuid": gpu and gpu.uuid, "architectures": architectures}
    yield "extension", Trial(host.host.name, "compute.extension", arguments, BUILD_SECONDS)


def like_gpus(host: HostPlan) -> list[list[Gpu]]:
    """Each kind of which the host has several."""
    kinds = defaultdict(list)
    for gpu in (gpu for gpu in host.compute_gpus if gpu.usable):
        kinds[gpu.name].append(gpu)
    return [gpus for gpus in kinds.values() if len(gpus) > 1]


def _within_host(host: HostPlan, runtime: dict[str, Any]) -> Iterator[tuple[str, Trial]]:
    for gpus in like_gpus(host):
        if len(uuids := [gpu.uuid for gpu in gpus if has_room(gpu)]) > 1:
            trial = Trial(host.host.name, "collective.within_host", {"runtime": runtime, "uuids": uuids}, GPU_SECONDS)
            yield f"{WITHIN_HOST} {gpus[0].name}", trial


def _collectives(plan: Plan, collective_groups: Mapping[str, Hashable], timeout: float) -> HostTrials:
    """One rank a host. NCCL does not work with gloo, nor across its own versions, so only like hosts join."""
    groups: dict[Hashable, list[HostPlan]] = defaultdict(list)
    for name, team in collective_groups.items():
        host = plan[name]
        joins = "network.collective" not in host.host.settings.ignore_checks and (_emptiest(host) or not host.on_gpus)
        if joins and host.ip and _runtime(host) and host.snapshot and host.snapshot.runtime.torch:
            groups[team, host.on_gpus, host.snapshot.runtime.torch.version].append(host)
    trials = {}
    for members in (members for members in groups.values() if len(members) > 1):
        busy = {listener.port for host in members if host.snapshot for listener in host.snapshot.listeners}
        common = {
            "addresses": [host.ip for host in members],
            "ports": list(islice((port for port in count(FIRST_PORT) if port not in busy), 2)),
        }
        names = tuple(host.host.name for host in members)
        for rank, host in enumerate(members):
            gpu = _emptiest(host)
            own = {"runtime": _runtime(host), "rank": rank, "uuid": gpu and gpu.uuid, "env": host.collective_env}
            seconds = int(2 * timeout) + SPARE_SECONDS
            trials[names[rank], "all-reduce"] = Trial(
                names[rank], "collective.all_reduce", common | own, seconds, with_hosts=names
            )
    return trials


def deep_rounds(
    plan: Plan, collective_groups: Mapping[str, Hashable], selected: Collection[str], timeout: float
) -> list[HostTrials]:
    """`teams` has the hosts to try. Those with equal values join in one all-reduce."""
    # A GPU that does not compute is the cause of whatever else fails on it.
    on_gpus = ("gpu.compute", "gpu.p2p", "extensions.build", "network.collective")
    rounds: list[HostTrials] = []
    for check_ids, make in (
        (on_gpus, _products),
        (["gpu.p2p"], _copies),
        (["extensions.build"], _extension),
        (["network.collective"], _within_host),
    ):
        rounds.append({})
        for name in collective_groups:
            ignored = plan[name].host.settings.ignore_checks
            asked = set(check_ids) & set(selected) - set(ignored)
            # The first check reads the trial. The others only rest on that.
            if asked and check_ids[0] not in ignored and (runtime := _runtime(plan[name])):
                rounds[-1].update(((name, label), trial) for label, trial in make(plan[name], runtime))
    return [*rounds, _collectives(plan, collective_groups, timeout) if "network.collective" in selected else {}]
