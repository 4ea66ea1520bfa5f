"""DeepSpeed's built ops, the locks of torch's extension builds, and a build of our own."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from gpufleet.agent.probe.build_locks import LOCAL_FILESYSTEMS
from gpufleet.agent.protocol.results import ExtensionBuild
from gpufleet.agent.trials import compute
from gpufleet.plan.installed import current_stacks
from gpufleet.plan.model import HostPlan, StackPlan
from gpufleet.services.base import Label, Trial, trial
from gpufleet.snapshot.stacks import Extensions, InstalledStack
from gpufleet.snapshot.tooling import BuildLock
from gpufleet.stacks import cuda
from gpufleet.validation import Finding, Host, blocked, check, fail, ok, skip, unknown, warn
from gpufleet.validation.deep import emptiest_gpu, torch_interpreter
from gpufleet.validation.findings import Repair
from gpufleet.validation.stacks import runtime_in

# From here torch takes an flock, which dies with its holder, and leaves the file.
FLOCK_TORCH = (2, 14)
BUILD_SECONDS = 900
READS = ["stack", "stacks", "environment"]
EXTENSION = Label[ExtensionBuild]("extension")


def _mismatch(found: Extensions) -> str | None:
    """DeepSpeed's own rule: the same minor version of torch and, on GPUs, of CUDA."""
    if found.built_for_torch.split(".")[:2] != found.torch.split(".")[:2]:
        return f"were built for torch {found.built_for_torch}, but torch is {found.torch}"
    if found.accelerator == "cuda" and found.built_for_cuda.split(".")[:2] != found.torch_cuda.split(".")[:2]:
        return f"were built for CUDA {found.built_for_cuda}, but torch has CUDA {found.torch_cuda or 'none'}"
    return None


@check("extensions.abi", needs=["stack.packages"], reads=READS, per="stack")
def ops_load(host: Host, planned: StackPlan | None) -> Iterator[Finding]:
    """The built ops load in this torch.

    They were built for this torch, CUDA, CPU and these GPUs.
    """
    if planned and not planned.lock.deepspeed_ops:
        return
    runtime, target = runtime_in(host.plan, planned), planned.id if planned else ""
    found, proof, rebuild = runtime.extensions, runtime.proof, Repair("rebuild ops", target)
    fix = host.deploy_again() if planned else "Install DeepSpeed again, so that its ops are built for this torch."
    if planned and isinstance(runtime, InstalledStack) and runtime.build != planned.build:
        built, wanted = runtime.build.model_dump(), planned.build.model_dump()
        differences = [f"{key} {built[key]}, not {wanted[key]}" for key in wanted if built[key] != wanted[key]]
        yield fail(f"DeepSpeed was built for {'; '.join(differences)}", fix=fix).with_repair(Repair("restore", target))
    elif found is None or not found.ops:
        yield skip("there are no prebuilt ops")
    elif mismatch := _mismatch(found):
        yield fail(f"{', '.join(found.ops)} {mismatch}", fix=fix).with_repair(rebuild)
    elif proof and proof.ops:
        message = "; ".join(f"{op} does not load: {error}" for op, error in proof.ops.items())
        yield fail(message, fix=f"invoke repair --deep --limit {host.name}" if planned else fix).with_repair(rebuild)
    else:
        yield ok(f"{', '.join(found.ops)}: built for torch {found.built_for_torch}{', and loaded' * bool(proof)}")


def _ignores_leftovers(torch: str) -> bool:
    return Version(torch).release >= FLOCK_TORCH


def _is_harmless(host: Host, lock: BuildLock) -> bool:
    """A leftover hangs only an older torch that shares its cache."""
    cache, torch = Path(lock.path).parents[1].name, host.plan.runtime.torch
    if (stack := current_stacks(host.snapshot).get(cache)) and stack.torch:
        return _ignores_leftovers(stack.torch.version)
    if torch and host.snapshot.environment:
        python = "".join(host.snapshot.environment.python.split(".")[:2])
        if cache == f"py{python}_{'cu' + torch.cuda.replace('.', '') if torch.cuda else 'cpu'}":
            return _ignores_leftovers(torch.version) and (lock.built_by is None or _ignores_leftovers(lock.built_by))
    return lock.built_by is not None and _ignores_leftovers(lock.built_by)


def _judge(host: Host, lock: BuildLock) -> Finding:
    remove = f"rm {shlex.quote(lock.path)}"
    if lock.holders:
        return ok(f"{lock.path} is held by a running build, {lock.holders[0]}")
    stacks, torch, cache = current_stacks(host.snapshot), host.plan.runtime.torch, Path(lock.path).parents[1].name
    if stacks and cache not in stacks and cache in host.snapshot.built_stacks:
        return ok(f"{lock.path} is in the cache of a stack that is no longer current")
    if _is_harmless(host, lock):
        if torch and not stacks and not _ignores_leftovers(torch.version) and not re.fullmatch(r"py\d+_\w+", cache):
            message = (
                f"torch {lock.built_by} left {lock.path}, which hangs torch {torch.version} if that shares the cache"
            )
            return warn(message, fix=f"Give each torch its own TORCH_EXTENSIONS_DIR. Then: {remove}")
        return ok(f"{lock.path} is left over, which is harmless from torch 2.14 on")
    if lock.workers:
        message = f"no process has {lock.path} open, but {lock.workers[0]} still works in its folder"
        return unknown(message, fix="Validate again when that has ended.")
    if lock.filesystem not in LOCAL_FILESYSTEMS:
        message = f"nothing on this host holds {lock.path}, but on {lock.filesystem} another host may"
        return unknown(message, fix=f"If no host that shares it is building, the next load will hang. Then: {remove}")
    if lock.hidden_processes:
        message = f"nothing that {host.snapshot.login} can see holds {lock.path}, but some processes are hidden"
        as_root = "" if host.snapshot.root else "Validate as root. "
        return unknown(message, fix=f"{as_root}If nothing is building, the next load will hang. Then: {remove}")
    if not lock.in_build_folder:
        message = f"nothing holds {lock.path}, and nothing beside it shows whether a build of torch left it"
        return warn(message, fix=f"If one did, the next load will hang. Then: {remove}")
    message = f"a dead build of {lock.owner} has left {lock.path}; the next load will hang"
    return fail(message, fix=f"invoke repair --limit {host.name}").with_repair(Repair("unlock", lock.path))


@check("extensions.locks", reads=["build_locks"])
def no_stale_lock(host: Host) -> Iterator[Finding]:
    """No dead build has left its lock in an extension cache.

    See [build locks](checks.md#build-locks).
    """
    found = host.snapshot.build_locks
    yield from (_judge(host, lock) for lock in found.locks)
    for cache, reason in found.unsearched.items():
        yield unknown(f"the cache {cache} could not be searched: {reason}", fix="See to its mount, or clear it.")
    if found.unreadable:
        yield unknown(
            f"{host.snapshot.login} may not search {found.unreadable}", fix="Validate as root, or as its user."
        )
    elif not found.locks and not found.unsearched:
        caches = "any user's extension cache" if found.all_users else f"the caches that {host.snapshot.login} may read"
        yield ok(f"there is no build lock in {caches}")


def _build_trial(host: HostPlan) -> Iterator[Trial]:
    runtime, toolkit, built = torch_interpreter(host), host.runtime.toolkit, host.runtime.extensions
    nvcc = toolkit.version if toolkit else None
    if runtime is None or (host.on_gpus and not nvcc) or (host.torch_stack and not host.torch_stack.lock.toolkit):
        return
    gpu = emptiest_gpu(host)
    gpus = ([gpu] if gpu else host.compute_gpus[:1]) if host.on_gpus else []
    usual = ["fused_adam", "cpu_adam"] if host.on_gpus else ["cpu_adam"]
    yield trial(compute.extension, host.host.name, EXTENSION)(
        runtime=runtime,
        op=next((op for op in usual if built and op in built.ops), usual[0]),
        uuid=gpu.uuid if gpu else None,
        architectures=[cuda.dotted(cuda.target(one.capability, nvcc or "0") or one.capability) for one in gpus],
        timeout=BUILD_SECONDS,
    )


@check(
    "extensions.build",
    needs=["stack.packages", "extensions.abi"],
    consults=["gpu.compute"],
    reads=READS,
    deep=True,
    trials=_build_trial,
)
def new_extension_works(host: Host) -> Iterator[Finding]:
    """A new extension compiles, loads and computes as the services' user, and an op of DeepSpeed agrees with torch.

    It has 15 minutes. Of several stacks with torch, it tries the one that tries the GPUs.
    """
    runtime = host.plan.runtime
    tools = ["toolkit.files", "toolkit.version"] * host.plan.on_gpus + ["toolkit.compiler"]
    if host.trial(EXTENSION) is None:
        cause = host.fault(host.name, *tools)
        yield (
            blocked(cause) if cause else skip("there is no nvcc" if runtime.torch else "no torch is known on this host")
        )
        return
    result = host.result(host.name, EXTENSION)
    op = result.get("op")
    user = result.get("user", host.snapshot.layout.user)
    step = "build" if result["error"] else result["step"]
    if step:
        built = step in ("run", "op")
        cause = host.fault(host.name, *(["gpu.compute"] if built else []), *(tools if step != "run" else []))
        what = {
            "import": f"{user} cannot import torch",
            "build": f"{user} cannot build and load an extension",
            "run": "a new extension builds and loads, but does not run",
            "op": f"DeepSpeed's {op} does not agree with torch",
        }[step]
        fix = "Fix what the error names. `invoke validate --only toolkit,gpu` examines the tools and the GPUs."
        finding = fail(f"{what}: {result['error'] or result['fault']}", fix)
        yield replace(blocked(cause), message=f"{what}; {blocked(cause).message}") if cause else finding
    elif not result["ran"]:
        yield unknown(
            "a new extension builds and loads, but no GPU has room to run it", "Stop a service, and validate again."
        )
    else:
        compared = (
            f"{op} is within {result['gap']:.0e} of torch" if result["gap"] is not None else "there is no DeepSpeed"
        )
        yield ok(f"{user} built, loaded and ran an extension; {compared}")
