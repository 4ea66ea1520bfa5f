"""Makes a diagnosis's fix exact with what its host is now."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from packaging.utils import canonicalize_name

from gpufleet.diagnosis.filling import cuda_of_driver, driver_for
from gpufleet.diagnosis.judging import Cause
from gpufleet.plan.model import HostPlan
from gpufleet.plan.no_gpu import no_gpu
from gpufleet.services.base import PlannedService
from gpufleet.snapshot.hardware import Gpu
from gpufleet.snapshot.host import Snapshot
from gpufleet.snapshot.stacks import Runtime
from gpufleet.stacks import cuda
from gpufleet.stacks.lock import Lockfile

GB = 10**9
HOLDERS_SHOWN = 3
# What is shown of a stack where the log names no package.
MAIN_PACKAGES = ("torch", "transformers", "vllm", "deepspeed", "llama.cpp")


@dataclass(frozen=True)
class _Case:
    cause: Cause
    plan: HostPlan
    snapshot: Snapshot
    service: PlannedService | None

    @property
    def gpus(self) -> list[Gpu]:
        """The service's, or else all."""
        own = {gpu.uuid for gpu in self.service.gpus} if self.service else set()
        return [gpu for gpu in self.snapshot.driver.working_gpus if gpu.uuid in own or not own]

    @property
    def lock(self) -> Lockfile | None:
        """That of a managed service. Any other log may be from an environment that gpufleet does not know."""
        return self.service.lock if self.service and self.service.managed else None

    @property
    def runtime(self) -> Runtime:
        stack = self.plan.stack_of(self.service) if self.service else None
        return (self.plan.installed(stack) if stack else self.snapshot.environment) or Runtime()

    @property
    def built_for(self) -> str | None:
        return self.runtime.torch.cuda if self.runtime.torch else self.lock.cuda if self.lock else None

    def version_of(self, package: str) -> str | None:
        if self.lock:
            return self.lock.version_of(package)
        installed = self.snapshot.environment.packages if self.snapshot.environment else []
        return next((one.version for one in installed if canonicalize_name(one.name) == package), None)


def _driver(case: _Case) -> Iterator[str]:
    if case.snapshot.driver.working_gpus:
        yield f"driver {case.snapshot.driver.version} works now, so a restart of the program may be enough"
    else:
        problem = no_gpu(case.snapshot, cuda.least_driver(case.built_for or "12.0"))
        yield f"{problem.message}. {problem.fix}".removesuffix(".")


def _driver_version(case: _Case) -> Iterator[str]:
    driver, built_for = case.snapshot.driver, case.built_for
    if driver.error:
        return
    has = cuda_of_driver(driver.version)
    yield f"the driver is {driver.version}{f', which has CUDA {has}' if has else ''}"
    if has and built_for and [*map(int, built_for.split("."))] > [*map(int, has.split("."))]:
        needed = driver_for(built_for) if case.cause.rule == "newer-ptx" else f"{cuda.least_driver(built_for)} or newer"
        if case.cause.rule == "newer-ptx" or has.partition(".")[0] != built_for.partition(".")[0]:
            yield f"the build is for CUDA {built_for}, so install driver {needed}, or a build for CUDA {has}"


def _fabric_manager(case: _Case) -> Iterator[str]:
    nvidia = case.snapshot.nvidia
    manager, driver = nvidia.fabric_manager, nvidia.module_version or case.snapshot.driver.version
    if manager is None:
        yield "no NVSwitch is seen"
    elif manager.version is None:
        yield f"no Fabric Manager was found, so install version {driver}"
    elif manager.version != driver:
        yield f"Fabric Manager is {manager.version} and the driver is {driver}, so install Fabric Manager {driver}"
    else:
        yield f"Fabric Manager has the driver's version, {driver}, and {'runs' if manager.running else 'is stopped'}"


def _gpu_memory(case: _Case) -> Iterator[str]:
    own = str(case.service.work) if case.service else ""
    for gpu in case.gpus:
        others = sorted((one for one in gpu.processes or [] if one.service != own), key=lambda one: -(one.mib or 0))
        held = [f"{one} holds {one.mib or 'some'} MiB" for one in others[:HOLDERS_SHOWN]]
        yield ", and ".join([f"GPU {gpu.index} has {gpu.free_mib} of {gpu.capacity_mib} MiB free", *held])


def _gpus(case: _Case) -> Iterator[str]:
    if found := case.snapshot.driver.working_gpus:
        yield f"the driver lists GPU {','.join(str(gpu.index) for gpu in found)}"
        if len(on_bus := case.snapshot.nvidia.gpus_on_bus) > len(found):
            yield f"the PCI bus has {len(on_bus)}"
    else:
        yield from _driver(case)


def _architectures(case: _Case) -> Iterator[str]:
    yield from {gpu.capability: f"there is {gpu.label}" for gpu in reversed(case.gpus)}.values()
    if (torch := case.runtime.torch) and torch.code:
        yield f"torch {torch.version} has code for {', '.join(map(cuda.dotted, torch.code.binary))}"


def _packages(case: _Case) -> Iterator[str]:
    named = [canonicalize_name(case.cause.values[key]) for key in ("caller", "owner") if key in case.cause.values]
    if found := [f"{name} {version}" for name in named or MAIN_PACKAGES if (version := case.version_of(name))]:
        yield f"{f'the stack {case.lock.name}' if case.lock else 'the environment'} has {' and '.join(found)}"
    if case.lock:
        yield "a stack is locked, so make such a change in its recipe and not with pip, or choose another `stack`"


def _toolkit(case: _Case) -> Iterator[str]:
    toolkit, wanted = case.runtime.toolkit, case.built_for
    if toolkit and toolkit.version:
        yield f"nvcc in {toolkit.home} is {toolkit.version}, and takes gcc {cuda.newest_gcc(toolkit.version)} at most"
    if toolkit and toolkit.compiler and toolkit.compiler.gcc:
        yield f"the compiler is gcc {toolkit.compiler.gcc}"
    if wanted:
        yield f"torch is built for CUDA {wanted}"
        fitting = [one for one in case.snapshot.toolkits if one.version.split(".")[0] == wanted.split(".")[0]]
        if fitting and not (toolkit and toolkit.home in [one.home for one in fitting]):
            yield f"set CUDA_HOME={fitting[0].home}, which has {fitting[0].version}"


def _locks(case: _Case) -> Iterator[str]:
    for lock in case.snapshot.build_locks.locks[:HOLDERS_SHOWN]:
        yield f"there is the lock {lock.path}{f', which {lock.holders[0]} holds' if lock.holders else ''}"


def _disks(case: _Case) -> Iterator[str]:
    for disk in case.snapshot.distinct_disks:
        yield f"{disk.path} has {disk.free / GB:.1f} GB free{' and is read-only' * disk.read_only}"


def _memory(case: _Case) -> Iterator[str]:
    if resources := case.snapshot.resources:
        name, space = ("/dev/shm", resources.shm) if case.cause.check == "host.shm" else ("RAM", resources.memory)
        if space:
            yield f"{name} has {space.available / GB:.2f} of {space.total / GB:.2f} GB free"


def _limits(case: _Case) -> Iterator[str]:
    running = case.service.listener.limits if case.service and case.service.listener else None
    if limits := running or (case.snapshot.resources and case.snapshot.resources.login_limits):
        values = {"open files": limits.files, "processes": limits.processes, "locked bytes": limits.locked_memory}
        shown = ", ".join(f"{'unlimited' if value is None else value} {name}" for name, value in values.items())
        yield f"{'the service' if running else 'a login'} may have {shown}"


def _ports(case: _Case) -> Iterator[str]:
    named = case.cause.values.get("port")
    for port in [int(named)] if named else case.service.ports.values() if case.service else []:
        holder = next((one.holder for one in case.snapshot.listeners if one.port == port), None)
        yield f"{holder} listens on port {port}" if holder else f"port {port} is free now"


def _network(case: _Case) -> Iterator[str]:
    if case.service and case.service.link and case.service.link.interface:
        yield f"the other hosts reach it at {case.service.link.ip} on {case.service.link.interface}"
    elif interfaces := case.snapshot.interfaces:
        yield f"the addresses are {', '.join(f'{address} on {name}' for address, name in interfaces.items())}"
    yield from (f"{port.name} is {port.state}" for port in case.snapshot.rdma if port.state != "ACTIVE")


def _flags(case: _Case) -> Iterator[str]:
    """The advice speaks in the program's flags, some of which gpufleet sets from keys of the inventory."""
    if case.service and case.service.managed:
        reserved = case.service.spec.reserved_flags
        named = re.findall(r"--[a-z-]+", case.cause.fix.replace("tensor parallel size", "--tensor-parallel-size"))
        if keys := sorted({f"`{reserved[flag]}`" for flag in named if reserved.get(flag, "").isidentifier()}):
            yield f"set {' and '.join(keys)} of {case.service.name} in the inventory, and not the flag"


# By check, or by its subject.
FACTS: dict[str, Callable[[_Case], Iterator[str]]] = {
    "driver.module": _driver,
    "driver.libraries": _driver,
    "driver.version": _driver_version,
    "driver.fabric-manager": _fabric_manager,
    "gpu.memory": _gpu_memory,
    "gpu.count": _gpus,
    "gpu.ids": _gpus,
    "gpu.arch": _architectures,
    "stack.packages": _packages,
    "model.loadable": _packages,
    "extensions.abi": _packages,
    "extensions.locks": _locks,
    "extensions.build": _toolkit,
    "toolkit": _toolkit,
    "host.disk": _disks,
    "host.memory": _memory,
    "host.shm": _memory,
    "host.limits": _limits,
    "host.ports": _ports,
    "host.address": _network,
    "network": _network,
}


def with_facts(cause: Cause, plan: HostPlan, service: PlannedService | None) -> Cause:
    if plan.snapshot is None:
        return cause
    case = _Case(cause, plan, plan.snapshot, service)
    of_check = FACTS.get(cause.check) or FACTS.get(cause.check.partition(".")[0])
    facts = [*(of_check(case) if of_check else ()), *_flags(case)]
    return replace(cause, fix=f"{cause.fix} On {plan.host.name}, {'; '.join(facts)}.") if facts else cause
