"""Choosing a host's device, stack and ops."""

from packaging.version import Version

from gpufleet.fleet.host import FleetHost
from gpufleet.plan.model import Problem, StackPlan
from gpufleet.probe.snapshot import Build, Snapshot
from gpufleet.stacks.lock import Lock

OR_CPU = 'or set "device": "cpu".'


def _system_problem(lock: Lock, snapshot: Snapshot) -> Problem | None:
    if snapshot.machine != "Linux x86_64":
        return Problem(
            "stack.packages", f"the stacks are for Linux x86_64, not {snapshot.machine}", "Use another host."
        )
    if not snapshot.glibc or Version(snapshot.glibc) < Version(lock.least_glibc):
        message = f"{lock.name} needs glibc {lock.least_glibc}, and the host has {snapshot.glibc or 'none'}"
        return Problem("stack.packages", message, "Upgrade the host's operating system.")
    return None


def _gpu_problem(lock: Lock, snapshot: Snapshot) -> Problem | None:
    driver = snapshot.driver
    cards = [card for card in driver.cards if not card.error]
    if driver.error or not cards:
        message = f"no usable GPU: {driver.error or 'the driver lists no working card'}"
        return Problem("driver.module", message, f"Install NVIDIA driver {lock.least_driver} or newer, {OR_CPU}")
    if Version(driver.version).major < lock.least_driver:
        message = f"{lock.name} needs driver {lock.least_driver} or newer, and the host has {driver.version}"
        return Problem("driver.version", message, f"Upgrade the driver, {OR_CPU}")
    for card in cards:
        major, minor = card.capability
        if not any(major == built[0] and minor >= built[1] for built in lock.architectures):
            message = f"{lock.name} has no code for GPU {card.index}, {card.name} (compute capability {major}.{minor})"
            return Problem("gpu.arch", message, f"Use a stack that has, {OR_CPU}")
    return None


def choose_stack(host: FleetHost, locks: list[Lock], snapshot: Snapshot) -> tuple[StackPlan, list[Problem]]:
    """Name a stack even where there are problems, so that the rest of the plan can be shown."""
    # A host keeps the stack that it has.
    locks = [lock for lock in locks if snapshot.stack and lock.name == snapshot.stack.name] or locks
    lock = next(
        (lock for lock in locks if not (_system_problem(lock, snapshot) or _gpu_problem(lock, snapshot))), locks[0]
    )
    system, gpu = _system_problem(lock, snapshot), _gpu_problem(lock, snapshot)
    specs = host.services.values()

    if host.settings.device == "cpu":
        on_gpu, reason = False, 'the inventory has "device": "cpu"'
    elif specs and not any(spec.gpu_request().count for spec in specs) and (gpu or not host.settings.deepspeed_ops):
        on_gpu, reason = False, "its services need no GPU"
    elif gpu is None:
        on_gpu, reason = True, f"driver {snapshot.driver.version} and every card suit it"
    else:
        # A driver that breaks must not move a serving host onto its CPU.
        was_on_gpu = snapshot.stack is not None and snapshot.stack.build.accelerator == "cuda"
        on_gpu, reason = host.settings.device == "cuda" or was_on_gpu, gpu.message

    problems = [problem for problem in (system, gpu if on_gpu else None) if problem]
    chosen = host.settings.deepspeed_ops
    ops = sorted(set(chosen)) if chosen is not None else ["fused_adam" if on_gpu else "cpu_adam"]
    capabilities = sorted({card.capability for card in snapshot.driver.cards if on_gpu and not card.error})
    build = Build(
        accelerator="cuda" if on_gpu else "cpu",
        ops=ops,
        architectures=[f"{major}.{minor}" for major, minor in capabilities] if ops else [],
        # These ops are compiled with -march=native.
        cpu_type=snapshot.cpu_type if any(not on_gpu or op.startswith("cpu_") for op in ops) else None,
    )
    if absent := [op for op in ops if op not in lock.deepspeed_ops[build.accelerator]]:
        message = f"{', '.join(absent)} cannot be built for device {build.accelerator}"
        problems.append(Problem("extensions.abi", message, "Take it out of deepspeed_ops."))
    return StackPlan(lock, build, reason), problems
