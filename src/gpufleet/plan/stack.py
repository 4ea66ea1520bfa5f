"""Choosing a host's stack and device."""

from collections.abc import Iterator
from dataclasses import replace

from packaging.version import Version

from gpufleet.errors import PlanProblem
from gpufleet.fleet.host import FleetHost
from gpufleet.plan.gpus import with_deciding_gpus
from gpufleet.plan.health import within_reach
from gpufleet.plan.model import StackPlan
from gpufleet.plan.no_gpu import OR_CPU, no_gpu
from gpufleet.plan.ops import plan_ops
from gpufleet.snapshot.host import Snapshot
from gpufleet.stacks import cuda
from gpufleet.stacks.lock import Lockfile


def _system_problem(lock: Lockfile, snapshot: Snapshot) -> PlanProblem | None:
    if snapshot.machine != "Linux x86_64":
        return PlanProblem(
            "stack.packages", f"the stacks are for Linux x86_64, not {snapshot.machine}", "Use another host."
        )
    if not snapshot.glibc or Version(snapshot.glibc) < Version(lock.least_glibc):
        message = f"{lock.name} needs glibc {lock.least_glibc}, and the host has {snapshot.glibc or 'none'}"
        return PlanProblem("stack.packages", message, "Upgrade the host's operating system.")
    return None


def _needed_driver(lock: Lockfile, snapshot: Snapshot) -> str:
    blackwell = any(gpu.capability >= cuda.BLACKWELL for gpu in snapshot.driver.working_gpus)
    return max(lock.least_driver, cuda.BLACKWELL_DRIVER, key=Version) if blackwell else lock.least_driver


def _gpu_problems(lock: Lockfile, snapshot: Snapshot) -> Iterator[PlanProblem]:
    """Those that no new driver fixes come first."""
    driver, needed = snapshot.driver, _needed_driver(lock, snapshot)
    if driver.error or not driver.working_gpus:
        yield no_gpu(snapshot, needed)
        return
    if gpu := next((gpu for gpu in driver.working_gpus if not cuda.runs(lock.architectures, gpu.capability)), None):
        yield PlanProblem("gpu.arch", f"{lock.name} is not compiled for {gpu.label}", f"Use a stack that has, {OR_CPU}")
    if Version(driver.version) < Version(needed):
        message = f"{lock.name} needs driver {needed} or newer, and the host has {driver.version}"
        fix = within_reach(snapshot, "Upgrade the driver to", "Rent a machine with driver")
        yield PlanProblem("driver.version", message, f"{fix} {needed} or newer, {OR_CPU}")


def _misfits(lock: Lockfile, snapshot: Snapshot, on_gpu: bool) -> list[PlanProblem]:
    return list(filter(None, [_system_problem(lock, snapshot), *(_gpu_problems(lock, snapshot) if on_gpu else ())]))


def _nearest(locks: list[Lockfile], snapshot: Snapshot, on_gpu: bool) -> Lockfile:
    """The first that fits. Failing that, the one that the smallest upgrade of the driver would make fit."""

    def distance(lock: Lockfile) -> tuple[int, Version]:
        checks = [problem.check for problem in _misfits(lock, snapshot, on_gpu)]
        if checks == ["driver.version"]:
            return 1, Version(_needed_driver(lock, snapshot))
        return sum(2 for check in checks if check != "driver.version"), Version("0")

    return min(locks, key=distance)


def _kept(locks: list[Lockfile], snapshot: Snapshot) -> list[Lockfile]:
    """By the release, since the record of a stack that is being rebuilt is missing."""
    present = snapshot.release.stack.rpartition("-")[0] if snapshot.release and snapshot.release.stack else None
    return [lock for lock in locks if lock.name == present]


def least_driver(locks: list[Lockfile], snapshot: Snapshot) -> Version:
    """The oldest with which the host gets a stack for its GPUs."""
    candidates = _kept(locks, snapshot) or locks
    if snapshot.driver.error:
        return min(Version(lock.least_driver) for lock in candidates)
    return Version(_needed_driver(_nearest(candidates, snapshot, on_gpu=True), snapshot))


def _device(host: FleetHost, gpu: PlanProblem | None, snapshot: Snapshot) -> tuple[bool, str]:
    """Whether it runs on its GPUs, and why."""
    if host.settings.device == "cpu":
        return False, 'the inventory has "device": "cpu"'
    if host.needs_no_gpu and (gpu or not host.settings.deepspeed_ops):
        return False, "its services need no GPU"
    if gpu is None:
        return True, f"driver {snapshot.driver.version}, glibc {snapshot.glibc} and every GPU suit it"
    # A driver that breaks must not move a serving host onto its CPU.
    was_on_gpu = snapshot.stack is not None and snapshot.stack.build.accelerator == "cuda"
    return host.settings.device == "cuda" or was_on_gpu, gpu.message


def choose_stack(
    host: FleetHost, locks: list[Lockfile], automatic: list[Lockfile], whole: Snapshot
) -> tuple[StackPlan, list[PlanProblem]]:
    """Name a stack even where there are problems, so that the rest of the plan can be shown."""
    snapshot = with_deciding_gpus(host, whole)
    kept = _kept(locks, snapshot)
    for_gpus = _nearest(kept or locks, snapshot, on_gpu=True)
    on_gpu, reason = _device(host, next(_gpu_problems(for_gpus, snapshot), None), snapshot)
    # It will keep this stack, and may get a service for its GPUs later.
    minds_gpus = on_gpu or (host.settings.device != "cpu" and not _misfits(for_gpus, snapshot, on_gpu=True))
    lock = _nearest(kept or locks, snapshot, minds_gpus)

    passed_over = {}
    for other in (other for other in locks if other is not lock):
        misfits = _misfits(other, snapshot, minds_gpus)
        if misfits:
            passed_over[other.name] = "; ".join(problem.message for problem in misfits)
        elif kept and (locks.index(other) < locks.index(lock) or _misfits(lock, snapshot, on_gpu)):
            passed_over[other.name] = f'it suits, but the host keeps {lock.name} until it has "stack": "{other.name}"'
        else:
            passed_over[other.name] = f"{lock.name} is newer"

    problems = _misfits(lock, snapshot, on_gpu)[:1]
    if problems and (fitting := next((one for one in automatic if not _misfits(one, snapshot, on_gpu)), None)):
        problems = [
            replace(problems[0], fix=f'{problems[0].fix} Or set "stack": "{fitting.name}", which suits this host.')
        ]
    build, omitted, op_problems = plan_ops(host, lock, whole, on_gpu)
    return StackPlan(lock, build, reason, passed_over, omitted), problems or op_problems
