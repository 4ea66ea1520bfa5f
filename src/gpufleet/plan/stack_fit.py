"""Whether a lock suits a host's system, driver and GPUs, and which of several does best."""

from collections.abc import Iterator

from packaging.version import Version

from gpufleet.errors import PlanProblem
from gpufleet.plan.health import within_reach
from gpufleet.plan.no_gpu import OR_CPU, no_gpu
from gpufleet.snapshot.host import Snapshot
from gpufleet.stacks import cuda
from gpufleet.stacks.lock import Lockfile


def _system_problem(lock: Lockfile, snapshot: Snapshot) -> PlanProblem | None:
    if snapshot.machine != "Linux x86_64":
        message = f"the stacks are for Linux x86_64, not {snapshot.machine}"
        return PlanProblem("stack.packages", message, "Use another host.")
    if not snapshot.glibc or Version(snapshot.glibc) < Version(lock.least_glibc):
        message = f"{lock.name} needs glibc {lock.least_glibc}, and the host has {snapshot.glibc or 'none'}"
        return PlanProblem("stack.packages", message, "Upgrade the host's operating system.")
    return None


def needed_driver(lock: Lockfile, snapshot: Snapshot) -> str:
    blackwell = any(gpu.capability >= cuda.BLACKWELL for gpu in snapshot.driver.working_gpus)
    return max(lock.least_driver or "0", cuda.BLACKWELL_DRIVER if blackwell else "0", key=Version)


def gpu_problems(lock: Lockfile, snapshot: Snapshot) -> Iterator[PlanProblem]:
    """Yield what keeps a lock from using the GPUs. What no new driver fixes comes first."""
    driver, needed = snapshot.driver, needed_driver(lock, snapshot)
    if not lock.cuda:
        yield PlanProblem("gpu.arch", f"{lock.name} has no CUDA", f"Use a stack that has, {OR_CPU}")
        return
    if driver.error or not driver.working_gpus:
        yield no_gpu(snapshot, needed)
        return
    if gpu := next((gpu for gpu in driver.working_gpus if not cuda.runs(lock.architectures, gpu.capability)), None):
        yield PlanProblem("gpu.arch", f"{lock.name} is not compiled for {gpu.label}", f"Use a stack that is, {OR_CPU}")
    if Version(driver.version) < Version(needed):
        message = f"{lock.name} needs driver {needed} or newer, and the host has {driver.version}"
        fix = within_reach(snapshot, "Upgrade the driver to", "Rent a machine with driver")
        yield PlanProblem("driver.version", message, f"{fix} {needed} or newer, {OR_CPU}")


def misfits(lock: Lockfile, snapshot: Snapshot, on_gpu: bool) -> list[PlanProblem]:
    return list(filter(None, [_system_problem(lock, snapshot), *(gpu_problems(lock, snapshot) if on_gpu else ())]))


def nearest(locks: list[Lockfile], snapshot: Snapshot, on_gpu: bool) -> Lockfile:
    """Return the first that fits. Failing that, the one that the smallest upgrade of the driver would make fit."""

    def distance(lock: Lockfile) -> tuple[int, Version]:
        checks = [problem.check for problem in misfits(lock, snapshot, on_gpu)]
        if checks == ["driver.version"]:
            return 1, Version(needed_driver(lock, snapshot))
        return sum(2 for check in checks if check != "driver.version"), Version("0")

    return min(locks, key=distance)


def passed_over(
    chosen: Lockfile, locks: list[Lockfile], snapshot: Snapshot, on_gpu: bool, keeper: str | None
) -> dict[str, str]:
    """Say why each other candidate lost. `keeper` names who had the chosen one already."""
    reasons = {}
    for other in (other for other in locks if other is not chosen):
        if found := misfits(other, snapshot, on_gpu):
            reasons[other.name] = "; ".join(problem.message for problem in found)
        elif keeper and (locks.index(other) < locks.index(chosen) or misfits(chosen, snapshot, on_gpu)):
            reasons[other.name] = f'it suits, but {keeper} keeps {chosen.name} until it has "stack": "{other.name}"'
        else:
            reasons[other.name] = f"{chosen.name} is newer"
    return reasons
