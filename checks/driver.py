"""The NVIDIA driver."""

from collections.abc import Iterator

from packaging.version import Version

from gpufleet.errors import PlanProblem
from gpufleet.plan.health import MEND_FABRIC, ask_provider, bar_to_cuda, within_reach
from gpufleet.plan.no_gpu import no_gpu
from gpufleet.snapshot.hardware import Gpu, numbered
from gpufleet.stacks import cuda
from gpufleet.validation import Finding, Host, blocked, check, fail, ok, skip, unknown, warn
from gpufleet.validation.gpus import examined_gpus, rest_of_gpus
from gpufleet.validation.registry import PLAN


def _why_no_gpu(host: Host) -> PlanProblem | None:
    """None where it has a driver that starts, or needs none."""
    snapshot, stack, torch = host.snapshot, host.plan.cuda_stack, host.plan.runtime.torch
    has_traces = snapshot.nvidia.gpus_on_bus or snapshot.nvidia.module_version or snapshot.driver.fault != "no library"
    if not snapshot.driver.error or not (host.plan.must_have_gpus or (host.settings.device == "auto" and has_traces)):
        return None
    return no_gpu(snapshot, (stack and stack.lock.least_driver) or cuda.least_driver((torch and torch.cuda) or "13.0"))


def _report(host: Host, problem: PlanProblem) -> Finding:
    kind = unknown if problem.unmeasured else warn if host.settings.device == "auto" else fail
    return kind(problem.message, problem.fix)


@check("driver.module")
def module_is_loaded(host: Host) -> Iterator[Finding]:
    """The kernel module is loaded.

    NVML proves it by starting, or by finding another version there. With `"device": "auto"`, a broken driver is a
    warning.
    """
    driver, problem = host.snapshot.driver, _why_no_gpu(host)
    if problem and problem.check == "driver.module":
        yield _report(host, problem)
    elif problem or (not driver.error and host.settings.device != "cpu"):
        yield ok(
            f"module {host.snapshot.nvidia.module_version or (driver.version if not problem else 'nvidia')} is loaded"
        )
    else:
        yield skip("the host uses no GPU")


@check("driver.libraries", needs=["driver.module"])
def libraries_match(host: Host) -> Iterator[Finding]:
    """The driver's libraries are there, and match the module."""
    driver, problem = host.snapshot.driver, _why_no_gpu(host)
    if problem and problem.check == "driver.libraries":
        yield _report(host, problem)
    elif problem:
        yield unknown("NVML did not start") if problem.unmeasured else skip("NVML did not start")
    elif driver.error or host.settings.device == "cpu":
        yield skip("the host uses no GPU")
    else:
        yield ok(f"the libraries of {driver.version} match the module")


@check("driver.version", needs=["driver.libraries"], reads=["driver", "environment"])
def driver_suits_torch(host: Host) -> Iterator[Finding]:
    """The driver is new enough for torch's CUDA."""
    driver, torch, stack = host.snapshot.driver, host.plan.runtime.torch, host.plan.cuda_stack
    needed = stack.lock.cuda if stack else torch.cuda if torch else None
    if not host.plan.on_gpus:
        yield skip("the host uses no GPU")
    elif needed is None:
        yield skip("no CUDA build of torch is known on this host")
    elif Version(driver.version) < Version(least := cuda.least_driver(needed)):
        fix = within_reach(host.snapshot, "Upgrade the driver to", "Rent a machine with driver")
        fix += f" {least} or newer, or install a torch of an older CUDA."
        cause = host.fault(host.name, PLAN) if stack else None
        yield (
            blocked(cause)
            if cause
            else fail(f"CUDA {needed} needs driver {least}, and the host has {driver.version}", fix)
        )
    else:
        yield ok(f"driver {driver.version} runs CUDA {needed}")


def _manager_fault(host: Host) -> Finding | None:
    """Of one that should run on this machine, where it can be seen."""
    nvidia, driver = host.snapshot.nvidia, host.snapshot.driver.version
    manager = nvidia.fabric_manager
    if manager is None or (nvidia.in_container and not manager.running):
        return None
    needs = " with nvlsm, load the ib_umad module" if nvidia.switches == "infiniband" else ""
    fix = f"Install Fabric Manager {driver}{needs}, hold it with the driver, then: "
    fix += "systemctl enable --now nvidia-fabricmanager"
    if manager.version and manager.version != driver:
        return fail(f"Fabric Manager is {manager.version}, but the driver is {driver}", fix)
    return (
        None if manager.running else fail(f"Fabric Manager is not {'running' if manager.version else 'installed'}", fix)
    )


def _seen_from_a_container(gpus: list[Gpu]) -> Finding:
    """Before Hopper a GPU does not tell its registration, but only Fabric Manager brings its links to a switch up."""
    if not any(gpu.nvlinks for gpu in gpus) or any(gpu.mig for gpu in gpus):
        return skip("Fabric Manager cannot be seen from a container")
    if all(any(gpu.nvlinks) for gpu in gpus):
        return ok("the links to the NVSwitches are up, which takes Fabric Manager")
    return fail("the links to the NVSwitches are down, as they are without Fabric Manager", ask_provider(MEND_FABRIC))


@check("driver.fabric-manager", needs=["driver.libraries"], reads=["driver", "nvidia"])
def fabric_manager_runs(host: Host) -> Iterator[Finding]:
    """Each GPU of an NVLink fabric is registered with it, and Fabric Manager runs where the NVSwitches are.

    It must have the driver's exact version. Without it, CUDA fails with "system not yet initialized".
    """
    snapshot, gpus = host.snapshot, [gpu for gpu in examined_gpus(host) if not gpu.error]
    manager, members = snapshot.nvidia.fabric_manager, [gpu for gpu in gpus if gpu.fabric]
    bars = [(gpu, bar) for gpu in members if (bar := bar_to_cuda(gpu, snapshot)) and bar.check != "gpu.health"]
    if not host.plan.on_gpus:
        yield skip("the host uses no GPU")
    elif fault := _manager_fault(host):
        yield fault
    elif bars:
        yield fail(f"CUDA cannot start on {numbered([gpu for gpu, _ in bars])}: {bars[0][1].message}", bars[0][1].fix)
    elif any("fabric" in gpu.unread for gpu in gpus):
        yield from (one for one in rest_of_gpus(host, ["fabric"], [], "") if one.status == "unknown")
    elif manager and manager.running and manager.version:
        yield ok(f"Fabric Manager {manager.version} runs" + f", and has registered {numbered(members)}" * bool(members))
    elif members:
        yield ok(f"{numbered(members)}: registered with the NVLink fabric")
    elif manager is None:
        yield skip("the host has no NVSwitch of its own, and no GPU needs a fabric")
    else:
        yield (
            unknown("Fabric Manager runs, but does not tell its version")
            if manager.running
            else _seen_from_a_container(gpus)
        )


@check("driver.persistence", needs=["driver.libraries"], reads=["driver"])
def persistence_is_on(host: Host) -> Iterator[Finding]:
    """Persistence mode is on.

    Off is a warning: the driver then unloads between jobs, which makes every start and every probe seconds slower.
    """
    gpus = examined_gpus(host)
    if off := [gpu for gpu in gpus if gpu.persistent is False]:
        waive = 'Only the machine\'s provider can turn it on. To accept it, add "driver.persistence" to ignore_checks.'
        fix = within_reach(host.snapshot, "systemctl enable --now nvidia-persistenced; nvidia-smi -pm 1", waive)
        yield warn(f"persistence is off on {numbered(off)}", fix)
    yield from rest_of_gpus(host, ["persistent"], faulty=off, well="persistence is on")
