"""Which of DeepSpeed's ops a host builds, for which GPUs, and with which nvcc."""

from collections.abc import Iterator

from packaging.version import Version

from gpufleet.agent.actions.cuda_home import FROM_HOST
from gpufleet.errors import PlanProblem
from gpufleet.fleet.host import FleetHost
from gpufleet.plan.gpus import deciding_gpus
from gpufleet.plan.model import StackPlan
from gpufleet.snapshot.host import Snapshot
from gpufleet.snapshot.stacks import Build
from gpufleet.snapshot.tooling import HostToolkit
from gpufleet.stacks import cuda
from gpufleet.stacks.lock import Lockfile


def _host_toolkit(lock: Lockfile, snapshot: Snapshot) -> HostToolkit | None:
    """The one that the stack has already, or else the nearest to torch's CUDA."""
    wanted = Version(lock.cuda)
    usable = [toolkit for toolkit in snapshot.toolkits if Version(toolkit.version).major == wanted.major]
    if snapshot.stack and snapshot.stack.build.toolkit in usable:
        return snapshot.stack.build.toolkit
    return min(usable, key=lambda toolkit: abs(Version(toolkit.version).minor - wanted.minor - 0.1), default=None)


def _get_toolkit(lock: Lockfile) -> str:
    major = Version(lock.cuda).major
    return (
        f"Install a CUDA {major} toolkit on the host, in a folder that only root can write (name it with cuda_home if "
        "it is not in /usr/local), and deploy."
    )


def _lacking(host: FleetHost, lock: Lockfile, build: Build, omitted: tuple[str, ...]) -> Iterator[PlanProblem]:
    for spec in host.services.values():
        if spec.extra and spec.extra not in lock.extras:
            fix = "Derive the stack from a built-in one, and run `invoke lock`."
            yield PlanProblem("stack.packages", f"{lock.name} lacks the packages that {spec.name} needs", fix)
        elif spec.ops and omitted:
            message = f"{spec.name} needs {', '.join(spec.ops)}, and {lock.name} has no nvcc to build them"
            yield PlanProblem("toolkit.files", message, _get_toolkit(lock))
    if absent := [op for op in host.settings.deepspeed_ops or [] if op not in lock.deepspeed_ops[build.accelerator]]:
        message = f"{', '.join(absent)} cannot be built for device {build.accelerator}"
        yield PlanProblem("extensions.abi", message, "Take it out of deepspeed_ops.")


def plan_ops(
    host: FleetHost, lock: Lockfile, snapshot: Snapshot, on_gpu: bool
) -> tuple[Build, tuple[str, ...], list[PlanProblem]]:
    """The build, the ops that it goes without, and why the host cannot do with that."""
    chosen = host.settings.deepspeed_ops
    needed = [op for spec in host.services.values() for op in spec.ops if on_gpu]
    ops = sorted({*needed, *(["fused_adam" if on_gpu else "cpu_adam"] if chosen is None else chosen)})
    borrows = on_gpu and lock.toolkit == FROM_HOST
    toolkit = _host_toolkit(lock, snapshot) if borrows else None
    omitted = tuple(ops) if borrows and toolkit is None else ()
    ops = [] if omitted else ops
    nvcc = toolkit.version if toolkit else lock.cuda
    deciding = deciding_gpus(host, snapshot)
    gpus = [
        one for one in snapshot.driver.working_gpus if one in deciding or cuda.runs(lock.architectures, one.capability)
    ]
    targets = {cuda.target(gpu.capability, nvcc) for gpu in gpus if on_gpu and ops}
    architectures = [cuda.dotted(one) for one in sorted(filter(None, targets))]
    # A GPU that does not answer has not gone.
    blind = snapshot.driver.error or any(gpu.error for gpu in snapshot.driver.gpus)
    if on_gpu and ops and blind and snapshot.stack and set(architectures) <= set(snapshot.stack.build.architectures):
        architectures = snapshot.stack.build.architectures
    build = Build(
        accelerator="cuda" if on_gpu else "cpu",
        ops=ops,
        architectures=architectures,
        # These ops are compiled with -march=native.
        cpu_type=snapshot.cpu_type if any(not on_gpu or op.startswith("cpu_") for op in ops) else None,
        toolkit=toolkit,
    )
    return build, omitted, list(_lacking(host, lock, build, omitted))


def without_nvcc(stack: StackPlan) -> PlanProblem | None:
    if stack.lock.toolkit != FROM_HOST or stack.build.accelerator != "cuda" or stack.build.toolkit:
        return None
    lost = ", ".join(stack.omitted_ops) or "new extensions"
    message = f"the host has no CUDA {Version(stack.lock.cuda).major} toolkit, so {stack.lock.name} goes without {lost}"
    return PlanProblem("toolkit.files", message, _get_toolkit(stack.lock))
