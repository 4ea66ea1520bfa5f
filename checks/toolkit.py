"""nvcc, the CUDA headers, and the other tools that an extension build calls."""

from collections.abc import Iterator

from packaging.version import Version

from gpufleet.plan.model import StackPlan
from gpufleet.plan.ops import without_nvcc
from gpufleet.snapshot.stacks import InstalledStack
from gpufleet.snapshot.tooling import Toolkit, Torch
from gpufleet.stacks import cuda
from gpufleet.validation import Finding, Host, blocked, check, fail, ok, skip, warn
from gpufleet.validation.stacks import rebuild_by_hand, runtime_in

ESSENTIAL = {"cuda_runtime.h", "libcudart.so"}
READS = ["stack", "stacks", "environment"]


def _get_toolkit(host: Host, stack: StackPlan | None, torch: Torch) -> str:
    if stack:
        return rebuild_by_hand(host.plan, stack, host.deploy_again())
    return (
        f"Install the CUDA {torch.cuda} toolkit and point CUDA_HOME at it, or name it with cuda_home in the inventory."
    )


def _why_no_nvcc_is_needed(host: Host, stack: StackPlan | None) -> str | None:
    runtime = runtime_in(host.plan, stack)
    if runtime.torch is None or runtime.toolkit is None or runtime.torch.cuda is None:
        return "no CUDA build of torch is known on this host"
    on_cpu = (
        runtime.build.accelerator == "cpu" if isinstance(runtime, InstalledStack) else host.settings.device == "cpu"
    )
    return "it uses no GPU, and has no nvcc" if on_cpu and runtime.toolkit.version is None else None


@check("toolkit.files", needs=["stack.packages"], reads=READS, per="stack")
def toolkit_is_whole(host: Host, stack: StackPlan | None) -> Iterator[Finding]:
    """nvcc, the CUDA headers and the libraries are there.

    Missing cuBLAS, cuSPARSE, cuSOLVER or cuRAND files are a warning.
    """
    if stack and not stack.lock.toolkit:
        return
    runtime = runtime_in(host.plan, stack)
    if reason := _why_no_nvcc_is_needed(host, stack) or (
        not stack and host.settings.device == "cpu" and "it uses no GPU"
    ):
        yield skip(reason)
        return
    assert runtime.torch and runtime.toolkit
    toolkit, fix = runtime.toolkit, _get_toolkit(host, stack, runtime.torch)
    if stack and (cause := host.fault(stack, "extensions.abi")) and toolkit.version is None:
        yield blocked(cause)
    elif stack and (note := without_nvcc(stack)):
        yield warn(note.message, note.fix)
    elif toolkit.version is None or ESSENTIAL & set(toolkit.missing):
        fault = toolkit.error or f"{toolkit.home} lacks {', '.join(toolkit.missing)}"
        # Without DeepSpeed, nothing here is known to compile.
        yield (fail if runtime.deepspeed else warn)(f"no CUDA extension can be built: {fault}", fix)
    elif toolkit.missing:
        yield warn(f"{toolkit.home} lacks {', '.join(toolkit.missing)}, which many extensions need", fix)
    else:
        yield ok(f"{toolkit.home} has nvcc, the headers and the libraries")


@check("toolkit.version", needs=["stack.packages"], reads=READS, per="stack")
def nvcc_matches_torch(host: Host, stack: StackPlan | None) -> Iterator[Finding]:
    """nvcc is of the CUDA major version that torch was built for.

    Another minor passes, unless this DeepSpeed refuses the pair.
    """
    if stack and not stack.lock.toolkit:
        return
    runtime = runtime_in(host.plan, stack)
    torch, toolkit, deepspeed = runtime.torch, runtime.toolkit, runtime.deepspeed
    if not (torch and torch.cuda and toolkit and toolkit.version):
        cause = host.fault(stack or host.name, "toolkit.files")
        yield blocked(cause) if cause else skip(_why_no_nvcc_is_needed(host, stack) or "there is no nvcc")
        return
    nvcc, wanted = toolkit.version, ".".join(torch.cuda.split(".")[:2])
    listed = deepspeed.interchangeable_cuda if deepspeed else None
    differs = f"nvcc in {toolkit.home} is {nvcc}, but torch was built for CUDA {wanted}"
    if nvcc == wanted:
        yield ok(f"nvcc is {nvcc}, as torch's CUDA is")
    elif Version(nvcc).major != Version(wanted).major:
        yield fail(differs, _get_toolkit(host, stack, torch))
    elif listed is not None and not {nvcc, wanted} <= set(listed):
        yield warn(f"{differs}, a pair that this DeepSpeed refuses", "Set DS_SKIP_CUDA_CHECK=1, or upgrade DeepSpeed.")
    else:
        yield ok(f"{differs}; a minor difference is harmless")


def _compiler_faults(toolkit: Toolkit, torch: Torch) -> Iterator[tuple[str, str]]:
    compiler, least = toolkit.compiler, cuda.least_gcc(torch.version)
    if compiler is None:
        yield "there is no C++ compiler", "Install g++."
    elif compiler.gcc and compiler.gcc < least:
        yield (
            f"{compiler.name} is gcc {compiler.gcc}, and torch {torch.version} needs {least}",
            "Name a newer one in CC and CXX.",
        )
    if toolkit.version and torch.cuda and toolkit.nvcc_compiler and (gcc := toolkit.nvcc_compiler.gcc):
        newest = toolkit.newest_gcc or cuda.newest_gcc(toolkit.version)
        if gcc > newest:
            yield (
                f"nvcc {toolkit.version} accepts gcc up to {newest}, and finds {gcc}",
                f"Name gcc {newest} in CC and CXX.",
            )
    if not toolkit.ninja:
        yield "there is no ninja on the PATH", "Install ninja in the environment."
    if not toolkit.python_headers:
        yield "there is no Python.h", "Install Python's headers: python3-dev or python3-devel."


@check("toolkit.compiler", needs=["stack.packages"], reads=READS, per="stack")
def compiler_suits(host: Host, stack: StackPlan | None) -> Iterator[Finding]:
    """The compiler suits torch and nvcc; ninja and Python's headers are there; libstdc++ is new enough.

    A libstdc++ older than the compiler's is a warning.
    """
    if stack and not stack.lock.toolkit:
        return
    runtime = runtime_in(host.plan, stack)
    if runtime.torch is None or runtime.toolkit is None:
        yield skip("no torch is known on this host")
        return
    toolkit, compiler = runtime.toolkit, runtime.toolkit.compiler
    if faults := list(_compiler_faults(toolkit, runtime.torch)):
        messages, fixes = zip(*faults, strict=True)
        fix = _get_toolkit(host, stack, runtime.torch) if stack else " ".join(fixes)
        yield (fail if runtime.deepspeed else warn)("; ".join(messages), fix)
    elif compiler and compiler.glibcxx and toolkit.loaded_glibcxx and compiler.glibcxx > toolkit.loaded_glibcxx:
        versions = (
            f"GLIBCXX_3.4.{compiler.glibcxx}, and the environment's libstdc++ ends at 3.4.{toolkit.loaded_glibcxx}"
        )
        yield warn(f"what {compiler.name} builds may need {versions}", "Upgrade libstdcxx-ng in the environment.")
    elif compiler:
        yield ok(f"{compiler.name}{f' (gcc {compiler.gcc})' if compiler.gcc else ''}, ninja and Python's headers suit")
