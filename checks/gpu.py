"""The GPUs: their code, who runs on them, their memory, and whether they compute."""

from collections.abc import Iterator

from gpufleet.agent.protocol.results import GpuFaults
from gpufleet.agent.trials import compute
from gpufleet.plan.fit import fit_on, is_loaded
from gpufleet.plan.health import ask_provider, within_reach
from gpufleet.plan.model import HostPlan
from gpufleet.services.base import GpuService, Label, PlannedService, Trial, trial
from gpufleet.services.memory import TRIAL_MIB, gib
from gpufleet.snapshot.hardware import Gpu, numbered
from gpufleet.snapshot.tooling import Code
from gpufleet.stacks import cuda
from gpufleet.validation import Finding, Host, blocked, check, fail, ok, skip, unknown, warn
from gpufleet.validation.deep import GPU_SECONDS, has_room, torch_interpreter
from gpufleet.validation.registry import PLAN

NO_GPU = "the host uses no GPU"
# Less than any CUDA context takes.
CONTEXT_MIB = 64
PRODUCT = Label[GpuFaults]("product")
COPIES = Label[GpuFaults]("copies")


def _lack(what: str, code: Code, gpus: list[Gpu], fix: str) -> Finding | None:
    lacking = [gpu for gpu in gpus if not cuda.runs(code.binary, gpu.capability)]
    has = f"it has {', '.join(map(cuda.dotted, code.binary)) or 'none'}"
    for gpu in lacking:
        if not any(one <= gpu.capability for one in code.ptx):
            return fail(f"{what} is not compiled for {gpu.label}; {has}", fix)
    for gpu in lacking:
        return warn(f"{what} has only PTX for {gpu.label}, which works only if the driver can compile it", fix)
    return None


@check("gpu.arch", needs=["stack.packages", "extensions.abi"], reads=["driver", "stack", "environment"])
def code_suits_gpus(host: Host) -> Iterator[Finding]:
    """torch and the ops have code for every GPU.

    PTX alone is a warning.
    """
    torch, deepspeed = host.plan.runtime.torch, host.plan.runtime.deepspeed
    gpus = host.plan.compute_gpus
    if not host.plan.on_gpus or torch is None:
        yield skip("no torch is known on this host" if host.plan.on_gpus else NO_GPU)
    elif torch.cuda is None:
        yield fail(f"torch {torch.version} has no CUDA", fix='Install a CUDA build of torch, or set "device": "cpu".')
    elif torch.code is None:
        yield unknown(f"the architectures of torch {torch.version} could not be read from its files")
    elif lack := _lack(f"torch {torch.version}", torch.code, gpus, "Use a stack or a torch that has."):
        yield lack
    else:
        ops = deepspeed.op_code if deepspeed else {}
        from_ampere = [gpu for gpu in gpus if gpu.capability >= (8, 0)]
        fix = "Build DeepSpeed's ops again, with this GPU in TORCH_CUDA_ARCH_LIST."
        lacks = [
            _lack(op, code, from_ampere if op in cuda.OPS_FROM_AMPERE else gpus, fix)
            for op, code in sorted(ops.items())
        ]
        targets = ", ".join(map(cuda.dotted, sorted({gpu.capability for gpu in gpus})))
        yield next(
            filter(None, lacks), ok(f"{', '.join(['torch', *sorted(ops)])}: code for compute capability {targets}")
        )


@check("gpu.ids", services=[GpuService], needs=[PLAN], reads=["driver"])
def processes_are_on_their_gpus(host: Host, service: PlannedService) -> Iterator[Finding]:
    """The service's GPUs exist, and each of its processes is on one of them.

    They are traced by pid and UUID. If the driver lists none it is unknown, or skipped in a container whose GPUs
    are in use.
    """
    found = host.occupancy.processes_of(service)
    strays = [(gpu, process) for gpu, process in found if gpu not in service.gpus]
    planned = numbered(service.gpus) if service.gpus else "no GPU"
    if not service.gpus and (not service.managed or not strays):
        yield skip(f"{service.name}: {'the inventory names no gpus for it' if host.plan.on_gpus else NO_GPU}")
    elif strays:
        where = "; ".join(f"pid {process.pid} is on GPU {gpu.index} ({gpu.uuid})" for gpu, process in strays[:4])
        fix = f"Make its code use only the device that it is given. Then: {host.restart(service)}"
        cause = host.fault(service, "service.config")
        yield (
            blocked(cause)
            if cause
            else fail(
                f"{service.name} has {planned}, but {where}",
                fix if service.managed else "Restart it on those GPUs, or correct gpus.",
            )
        )
    elif found:
        yield ok(f"{service.name}: " + ", ".join(f"pid {process.pid} is on GPU {gpu.index}" for gpu, process in found))
    elif cause := host.fault(service, "service.running", "service.config"):
        yield blocked(cause)
    elif host.snapshot.nvidia.in_container and all(gpu.used_mib >= CONTEXT_MIB for gpu in service.gpus):
        yield skip(f"{service.name}: memory is in use on {planned}, but a container cannot trace it to a process")
    else:
        fix = "Check that it does not run on the CPU."
        yield unknown(f"{service.name} has {planned}, but the driver lists none of its processes", fix)


@check("gpu.memory", services=[GpuService], needs=[PLAN], reads=["driver", "models"])
def model_fits(host: Host, service: PlannedService) -> Iterator[Finding]:
    """The service's models fit its GPUs, beside what others hold there.

    See [the estimate](gpus.md#whether-a-model-fits). One that does not fit, for a service that runs, is a warning. A
    model of unknown size passes once it is seen loaded.
    """
    found = host.occupancy.processes_of(service)
    gpus = service.gpus or list({gpu.uuid: gpu for gpu, _ in found}.values())
    if not gpus:
        yield skip(f"{service.name}: {'its GPUs are not known' if host.plan.on_gpus else NO_GPU}")
        return
    fit = fit_on(gpus, service, host.occupancy)
    if fit.fails and is_loaded(fit, host.occupancy):
        yield warn(f"{fit}. It has loaded, but may run out", fit.need.advice)
    elif fit.fails:
        problem = fit.problem(host.occupancy)
        yield fail(problem.message, problem.fix)
    elif not fit.need.unknown:
        yield ok(str(fit))
    elif cause := host.fault(service, "model.files", "service.running"):
        yield blocked(cause)
    elif held := sum(process.mib or 0 for _, process in found):
        free = min(gpu.free_mib for gpu in gpus)
        yield ok(f"{service.name} is loaded in {gib(held)}, and its fullest GPU has {gib(free)} free")
    else:
        yield unknown(f"whether {service.name} fits is unknown: {fit.need.unknown}")


def _too_full(gpus: list[Gpu]) -> Finding:
    fix = "Stop what runs there, and validate again."
    return unknown(
        f"{numbered(gpus)}: not tried, for it needs {gib(TRIAL_MIB)} free, no MIG and no exclusive holder", fix
    )


def _products(host: HostPlan) -> Iterator[Trial]:
    """A process for each GPU, so that one that hangs does not hide the others."""
    if runtime := torch_interpreter(host):
        for gpu in filter(has_room, host.compute_gpus):
            product = trial(compute.gpus, host.host.name, PRODUCT.of(gpu.uuid))
            yield product(runtime=runtime, test="product", uuids=[gpu.uuid], timeout=GPU_SECONDS)


@check(
    "gpu.compute",
    needs=["stack.packages", "driver.version", "driver.fabric-manager", "gpu.arch"],
    reads=["driver"],
    deep=True,
    trials=_products,
)
def gpus_compute(host: Host) -> Iterator[Finding]:
    """A matrix product is right on every GPU."""
    if not host.plan.on_gpus or host.plan.runtime.torch is None:
        yield skip("no torch is known on this host" if host.plan.on_gpus else NO_GPU)
        return
    gpus = host.plan.compute_gpus
    by_fault: dict[str | None, list[Gpu]] = {}
    for gpu in filter(has_room, gpus):
        result = host.result(host.name, PRODUCT.of(gpu.uuid))
        fault = result["error"] or next((one["fault"] for one in result["faults"]), None)
        by_fault.setdefault(fault, []).append(gpu)
    for fault, tried in by_fault.items():
        fix = "Check the driver and the kernel log. If one GPU stays wrong after a reset, replace it."
        fix = within_reach(host.snapshot, fix, ask_provider("check the driver and the GPU"))
        yield fail(f"{numbered(tried)}: {fault}", fix) if fault else ok(f"{numbered(tried)}: a matrix product is right")
    if untried := [gpu for gpu in gpus if not has_room(gpu)]:
        yield _too_full(untried)


def _copies(host: HostPlan) -> Iterator[Trial]:
    for service in host.services:
        uuids = [gpu.uuid for gpu in service.gpus if has_room(gpu)]
        if len(uuids) > 1 and (runtime := torch_interpreter(host)):
            copies = trial(compute.gpus, host.host.name, COPIES.of(service.name))
            yield copies(runtime=runtime, test="copy", uuids=uuids, timeout=GPU_SECONDS)


@check("gpu.p2p", services=[GpuService], needs=[PLAN, "gpu.compute"], reads=["driver"], deep=True, trials=_copies)
def copies_arrive(host: Host, service: PlannedService) -> Iterator[Finding]:
    """A copy arrives intact between every pair of the service's GPUs, both ways."""
    tried = list(filter(has_room, service.gpus))
    if len(service.gpus) < 2:
        yield skip(f"{service.name} does not span several GPUs")
        return
    if len(tried) > 1:
        result = host.result(host.name, COPIES.of(service.name))
        faults = [
            f"from GPU {tried[one['places'][0]].index} to GPU {tried[one['places'][1]].index}, {one['fault']}"
            for one in result.get("faults", [])
        ]
        if result["error"] or faults:
            more = f"; and {len(faults) - 3} more" if faults[3:] else ""
            fix = "Turn off ACS and the IOMMU, in the firmware or the kernel's options, or give it a single GPU."
            fix = within_reach(host.snapshot, fix, "Give it a single GPU, or rent another machine.")
            yield fail(f"{service.name}: {result['error'] or '; '.join(faults[:3])}{more}", fix)
        else:
            yield ok(f"{service.name}: copies arrive intact between all of {numbered(tried)}")
    if tried != service.gpus:
        yield _too_full([gpu for gpu in service.gpus if gpu not in tried])
