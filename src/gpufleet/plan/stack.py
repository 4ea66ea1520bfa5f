"""Choosing the lock and the device for a host's own stack, and for each service's."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from packaging.version import Version

from gpufleet.errors import PlanProblem
from gpufleet.fleet.host import FleetHost
from gpufleet.fleet.stacks import (
    Locks,
    followers,
    general_locks,
    host_locks,
    kind_locks,
    service_locks,
    wants_gpus,
)
from gpufleet.plan.gpus import deciding_gpus, with_only
from gpufleet.plan.installed import current_stacks, lock_name, released_stack
from gpufleet.plan.stack_fit import gpu_problems, misfits, nearest, needed_driver, passed_over
from gpufleet.services.base import Service
from gpufleet.snapshot.host import Snapshot
from gpufleet.stacks import cuda
from gpufleet.stacks.lock import Lockfile

NO_GPU_NEEDED = "its services need no GPU"


@dataclass(frozen=True)
class Choice:
    """A lock, with the device that it is to run on."""

    lock: Lockfile
    on_gpu: bool
    reason: str
    passed_over: dict[str, str]
    suits_gpus: bool
    """It could run on the GPUs, whether or not it is to."""
    problems: list[PlanProblem]


def takes_gpus(specs: Collection[Service]) -> bool:
    return any(spec.gpu_request().count for spec in specs)


def _device(host: FleetHost, idle: bool, gpu: PlanProblem | None, snapshot: Snapshot) -> tuple[bool, str]:
    """Decide whether a stack runs on the GPUs, and say why. `idle` says that its services take none."""
    if host.settings.device == "cpu":
        return False, 'the inventory has "device": "cpu"'
    if idle and (gpu or not host.settings.deepspeed_ops):
        return False, NO_GPU_NEEDED
    if gpu is None:
        return True, f"driver {snapshot.driver.version}, glibc {snapshot.glibc} and every GPU suit it"
    # A driver that breaks must not move a serving host onto its CPU.
    was_on_gpu = any(stack.build.accelerator == "cuda" for stack in current_stacks(snapshot).values())
    return host.settings.device == "cuda" or was_on_gpu, gpu.message


def _first_problem(
    lock: Lockfile, others: list[Lockfile], snapshot: Snapshot, on_gpu: bool, advice: str
) -> list[PlanProblem]:
    """`advice` is added to the fix, with the name of one of the `others` that would do."""
    problems = misfits(lock, snapshot, on_gpu)[:1]
    if problems and (fitting := next((one for one in others if not misfits(one, snapshot, on_gpu)), None)):
        return [replace(problems[0], fix=f'{problems[0].fix} Or set "stack": "{fitting.name}"{advice}.')]
    return problems


def _host_candidates(locks: Locks, host: FleetHost, snapshot: Snapshot) -> list[Lockfile]:
    """A host keeps its lock. The release tells which, since the record of a stack that is being rebuilt is missing."""
    candidates, present = host_locks(locks, host), lock_name(snapshot.release.stack if snapshot.release else None)
    return [lock for lock in candidates if lock.name == present] or candidates


def choose_for_host(locks: Locks, host: FleetHost, specs: Collection[Service], whole: Snapshot) -> Choice:
    snapshot, candidates = with_only(deciding_gpus(host, whole, specs), whole), _host_candidates(locks, host, whole)
    for_gpus = nearest(candidates, snapshot, on_gpu=True)
    idle = host.needs_no_gpu or (bool(specs or not for_gpus.cuda) and not takes_gpus(specs))
    on_gpu, reason = _device(host, idle, next(gpu_problems(for_gpus, snapshot), None), snapshot)
    suits_gpus = host.settings.device != "cpu" and not misfits(for_gpus, snapshot, on_gpu=True)
    # It will keep this stack, and may get a service for its GPUs later.
    lock = nearest(candidates, snapshot, on_gpu or suits_gpus)
    others = host_locks(locks, host)
    lost = passed_over(lock, others, snapshot, on_gpu or suits_gpus, "the host" if candidates != others else None)
    problems = _first_problem(lock, general_locks(locks), snapshot, on_gpu, ", which suits this host")
    return Choice(lock, on_gpu, reason, lost, suits_gpus, problems)


def _its_gpus(host: FleetHost, spec: Service, locks: list[Lockfile], whole: Snapshot) -> Snapshot:
    """Return the snapshot with only the GPUs that a service's stack must suit.

    Those are the ones that it names or has, or else all. Where no lock suits all, it is enough of them.
    """
    request, before, gpus = spec.gpu_request(), whole.remembered(spec.name), deciding_gpus(host, whole, [spec])
    groups = [gpus]
    if request.count and not request.ids:
        groups.insert(0, [gpu for gpu in gpus if before and gpu.uuid in before.gpus])
        groups += [[gpu for gpu in gpus if cuda.runs(lock.architectures, gpu.capability)] for lock in locks]
    views = (with_only(group, whole) for group in groups if len(group) >= request.count)
    return next(
        (view for view in views if any(not misfits(lock, view, True) for lock in locks)), with_only(gpus, whole)
    )


def choose_for_service(
    locks: Locks, host: FleetHost, spec: Service, whole: Snapshot, on_gpu: bool | None = None
) -> Choice:
    """Choose among a service's own locks. `on_gpu` is given where the host's other services have decided that."""
    wanted = wants_gpus(host, spec) if on_gpu is None else on_gpu
    candidates, present = service_locks(locks, spec, wanted), lock_name(released_stack(whole, spec.name))
    ranked = sorted(candidates, key=lambda lock: lock.name != present)
    snapshot = _its_gpus(host, spec, ranked, whole)
    gpu = next(gpu_problems(nearest(ranked, snapshot, on_gpu=True), snapshot), None)
    decided, reason = _device(host, False, gpu, snapshot) if takes_gpus([spec]) else (False, NO_GPU_NEEDED)
    on_gpu = decided if on_gpu is None else on_gpu
    if on_gpu != wanted:
        return replace(choose_for_service(locks, host, spec, whole, on_gpu), reason=reason)
    suits_gpus = host.settings.device != "cpu" and gpu is None
    lock = nearest(ranked, snapshot, on_gpu or suits_gpus)
    lost = passed_over(lock, candidates, snapshot, on_gpu or suits_gpus, spec.name if lock.name == present else None)
    problems = _first_problem(lock, kind_locks(locks, spec.kind, on_gpu), snapshot, on_gpu, f" on {spec.name}")
    return Choice(
        lock,
        on_gpu,
        reason if on_gpu == decided else "the host's other services decide its device",
        lost,
        suits_gpus,
        problems,
    )


def least_driver(locks: Locks, host: FleetHost, snapshot: Snapshot) -> Version:
    """Return the oldest driver with which the host and each of its services get a stack for their GPUs."""
    following = followers(locks, host)
    groups = [(_host_candidates(locks, host, snapshot), list(following.values()))]
    groups += [
        (service_locks(locks, spec, on_gpus=True), [spec])
        for place, spec in host.services.items()
        if place not in following and takes_gpus([spec])
    ]

    def needed(candidates: list[Lockfile], specs: list[Service]) -> Version:
        view = with_only(deciding_gpus(host, snapshot, specs), snapshot)
        if snapshot.driver.error:
            return min(Version(lock.least_driver or "0") for lock in candidates)
        return Version(needed_driver(nearest(candidates, view, on_gpu=True), view))

    having = [(candidates, specs) for candidates, specs in groups if any(lock.cuda for lock in candidates)]
    return max((needed(*group) for group in having), default=Version(cuda.least_driver("11.0")))
