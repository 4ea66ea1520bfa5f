"""Which of DeepSpeed's ops a stack gets, for which GPUs, and with which nvcc."""

from collections.abc import Iterator
from dataclasses import dataclass

from packaging.version import Version

from gpufleet.agent.actions.cuda_home import FROM_HOST
from gpufleet.errors import PlanProblem
from gpufleet.plan.model import StackPlan
from gpufleet.services.base import LoadsOps, Service
from gpufleet.snapshot.host import Snapshot
from gpufleet.snapshot.stacks import Build
from gpufleet.snapshot.tooling import HostToolkit
from gpufleet.stacks import cuda
from gpufleet.stacks.lock import Lockfile
from gpufleet.stacks.mending import lock_line

# DeepSpeed's builders compile these for no older GPU.
LEAST_CAPABILITY = {
    **dict.fromkeys(("inference_core_ops", "ragged_ops", "transformer_inference"), 6),
    **dict.fromkeys(("cutlass_ops", "ragged_device_ops"), 8),
}


@dataclass(frozen=True)
class Needs:
    """What services need in a stack, beyond its lock's own packages and the host's ops."""

    extras: frozenset[str] = frozenset()
    ops: frozenset[str] = frozenset()

    @classmethod
    def of(cls, *specs: Service) -> "Needs":
        return cls.of_kinds(*map(type, specs))

    @classmethod
    def of_kinds(cls, *kinds: type[Service]) -> "Needs":
        ops = frozenset(op for kind in kinds if issubclass(kind, LoadsOps) for op in kind.ops)
        return cls(frozenset(kind.extra for kind in kinds if kind.extra), ops)


def _host_toolkit(version: str, snapshot: Snapshot, before: Build | None) -> HostToolkit | None:
    """Return the one that the stack has already, or else the nearest to torch's CUDA."""
    wanted = Version(version)
    usable = [toolkit for toolkit in snapshot.toolkits if Version(toolkit.version).major == wanted.major]
    if before and before.toolkit in usable:
        return before.toolkit
    return min(usable, key=lambda toolkit: abs(Version(toolkit.version).minor - wanted.minor - 0.1), default=None)


def _cuda_major(lock: Lockfile) -> int:
    return Version(lock.cuda or "0").major


def _get_toolkit(lock: Lockfile) -> str:
    return (
        f"Install a CUDA {_cuda_major(lock)} toolkit on the host, in a folder that only root can write (name it with "
        "cuda_home if it is not in /usr/local), and deploy."
    )


def lacking(stack: StackPlan, spec: Service) -> Iterator[PlanProblem]:
    """Yield what a service needs, and its stack cannot have."""
    lock, ops = stack.lock, Needs.of(spec).ops
    if (spec.extra and spec.extra not in lock.extras) or (ops and not lock.deepspeed_ops):
        fix = "Derive the stack from a built-in one, and run `invoke lock --stack NAME`."
        yield PlanProblem("stack.packages", f"{lock.name} lacks the packages that {spec.name} needs", fix)
    elif ops and stack.omitted_ops:
        message = f"{spec.name} needs {', '.join(sorted(ops))}, and {lock.name} has no nvcc to build them"
        yield PlanProblem("toolkit.files", message, _get_toolkit(lock))


def unbuildable(stack: StackPlan, chosen: list[str] | None) -> Iterator[PlanProblem]:
    """Yield a problem if the inventory names ops that the stack cannot build on this host."""
    lock, build = stack.lock, stack.build
    named = (chosen or []) if lock.deepspeed_ops else []
    newest = max((Version(one).major for one in build.architectures), default=None)
    if absent := [op for op in named if op not in lock.deepspeed_ops[build.accelerator]]:
        message = f"{', '.join(absent)} cannot be built for device {build.accelerator}"
        yield PlanProblem("extensions.abi", message, "Take it out of deepspeed_ops.")
    elif named and stack.omitted_ops:
        message = f"deepspeed_ops has {', '.join(named)}, and the host has no CUDA {_cuda_major(lock)} toolkit"
        fix = f"{_get_toolkit(lock)} Or upgrade the driver for a newer stack, which brings its own, or set []."
        yield PlanProblem("toolkit.files", f"{message} for {lock.name} to build with", fix)
    elif newest and (op := next((op for op in named if newest < LEAST_CAPABILITY.get(op, 0)), None)):
        message = f"{op} needs compute capability {LEAST_CAPABILITY[op]}.0, and the GPUs have"
        yield PlanProblem("gpu.arch", f"{message} {' and '.join(build.architectures)}", "Take it out of deepspeed_ops.")


def plan_build(
    lock: Lockfile, needs: Needs, chosen: list[str] | None, snapshot: Snapshot, on_gpu: bool, before: Build | None
) -> StackPlan:
    """Work out how a lock is built on a host. `chosen` has the inventory's ops; `before` is the last build."""
    default = ["fused_adam" if on_gpu else "cpu_adam"]
    ops = (
        sorted({*(needs.ops if on_gpu else ()), *(default if chosen is None else chosen)}) if lock.deepspeed_ops else []
    )
    borrows = on_gpu and lock.toolkit == FROM_HOST
    toolkit = _host_toolkit(lock.cuda, snapshot, before) if borrows and lock.cuda else None
    omitted = tuple(ops) if borrows and toolkit is None else ()
    ops = [] if omitted else ops
    nvcc = toolkit.version if toolkit else lock.cuda
    gpus = [one for one in snapshot.driver.working_gpus if cuda.runs(lock.architectures, one.capability)]
    targets = {cuda.target(gpu.capability, nvcc) for gpu in gpus if on_gpu and ops}
    architectures = [cuda.dotted(one) for one in sorted(filter(None, targets))]
    # A GPU that does not answer has not gone.
    blind = snapshot.driver.error or any(gpu.error for gpu in snapshot.driver.gpus)
    if on_gpu and ops and blind and before and set(architectures) <= set(before.architectures):
        architectures = before.architectures
    build = Build(
        accelerator="cuda" if on_gpu else "cpu",
        ops=ops,
        architectures=architectures,
        # These ops are compiled with -march=native.
        cpu_type=snapshot.cpu_type if any(not on_gpu or op.startswith("cpu_") for op in ops) else None,
        toolkit=toolkit,
    )
    return StackPlan(lock.with_extras(needs.extras), build, omitted_ops=omitted)


def without_nvcc(stack: StackPlan) -> PlanProblem | None:
    if stack.lock.toolkit != FROM_HOST or stack.build.accelerator != "cuda" or stack.build.toolkit:
        return None
    lost = ", ".join(stack.omitted_ops) or "new extensions"
    message = f"the host has no CUDA {_cuda_major(stack.lock)} toolkit, so {stack.lock.name} goes without {lost}"
    return PlanProblem("toolkit.files", message, _get_toolkit(stack.lock))


def without_bloom(stack: StackPlan) -> PlanProblem | None:
    transformers = stack.lock.transformers
    if "transformer_inference" not in stack.build.ops or not (transformers and transformers.is_from("4.44")):
        return None
    message = f"DeepSpeed injects no kernels into BLOOM under {transformers} of {stack.lock.name}"
    # It needs driver 525, which a host with CUDA 11 lacks.
    shipped = 'Set "stack": "cu128-bloom".' if _cuda_major(stack.lock) > 11 else None
    fix = shipped or lock_line(stack.lock, ["transformers==4.43.4"])
    return PlanProblem("stack.packages", message, f"That matters only for BLOOM. {fix}")
