"""What the checks that start torch have in common."""

from itertools import count, islice

from gpufleet.agent.protocol.results import Interpreter, Rank
from gpufleet.plan.model import HostPlan
from gpufleet.plan.occupancy import Occupancy
from gpufleet.plan.release import choose_manager
from gpufleet.services.memory import TRIAL_MIB
from gpufleet.snapshot.hardware import Gpu, numbered

GPU_SECONDS = 180
FIRST_PORT = 28400
STAGES = ("start", "join", "reduce", "sum")


def has_room(gpu: Gpu) -> bool:
    return gpu.usable and not (gpu.exclusive and gpu.processes) and gpu.free_mib >= TRIAL_MIB


def emptiest_gpu(host: HostPlan) -> Gpu | None:
    gpus = filter(has_room, host.compute_gpus)
    return min(gpus, key=lambda gpu: (not Occupancy(host).is_healthy(gpu), -gpu.free_mib), default=None)


def torch_interpreter(host: HostPlan) -> Interpreter | None:
    """None where there is no torch to start, or the host's GPUs are not there to start it on."""
    snapshot, settings = host.snapshot, host.host.settings
    if snapshot is None or host.runtime.torch is None:
        return None
    stack, proof = host.installed_torch, host.runtime.proof
    if (proof and "torch" in proof.imports) or (stack and (stack.build.accelerator == "cuda") != host.on_gpus):
        return None
    folder = str(snapshot.layout.stacks / stack.id) if stack else None
    python = f"{folder}/bin/python" if folder else settings.python
    if python is None:
        return None
    return {
        "python": python,
        "stack": folder,
        "accelerator": "cuda" if host.on_gpus else "cpu",
        "cuda_home": settings.cuda_home,
        "user": snapshot.layout.user,
        "manager": choose_manager(host, snapshot),
    }


def free_ports(hosts: list[HostPlan], wanted: int) -> list[int]:
    busy = {listener.port for host in hosts if host.snapshot for listener in host.snapshot.listeners}
    return list(islice((port for port in count(FIRST_PORT) if port not in busy), wanted))


def blame_order(rank: Rank) -> tuple[bool, int]:
    """A rank that has ended is the cause of the others' waiting. Else it is those that are furthest behind."""
    return rank["stuck"], STAGES.index(rank["stage"])


def rank_fault(gpus: list[Gpu], ranks: list[Rank]) -> str | None:
    failed = [(gpu, rank) for gpu, rank in zip(gpus, ranks, strict=True) if rank["fault"]]
    if not failed:
        return None
    first = min((rank for _, rank in failed), key=blame_order)
    return f"{numbered([gpu for gpu, rank in failed if rank == first])}, at the {first['stage']}: {first['fault']}"
