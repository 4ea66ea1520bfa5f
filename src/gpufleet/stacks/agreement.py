"""Whether a resolved lock's torch, CUDA, compiler and DeepSpeed work together. Their metadata does not say."""

import re
from collections.abc import Iterator

from packaging.version import Version

from gpufleet.agent.actions.cuda_home import FROM_HOST
from gpufleet.agent.core.common import HostError
from gpufleet.stacks import cuda
from gpufleet.stacks.lock import Lockfile

# Earlier releases of DeepSpeed compile their ops as C++17, which this torch's headers refuse.
CPP20_TORCH, CPP20_DEEPSPEED = "2.14", "0.19.5"


def _minor(lock: Lockfile, pattern: str) -> str | None:
    versions = [package.version for package in [*lock.pypi, *lock.conda] if re.fullmatch(pattern, package.name)]
    return ".".join(versions[0].split(".")[:2]) if versions else None


def _cuda(lock: Lockfile, torch: str) -> Iterator[HostError]:
    # torch pins the runtime that it was built with.
    runtime = _minor(lock, r"nvidia-cuda-runtime(-cu\d+)?")
    nvcc = _minor(lock, "nvidia-cuda-nvcc|cuda-nvcc-tools")
    if runtime != lock.cuda:
        built = f"is built for CUDA {runtime}" if runtime else "brings no CUDA runtime"
        fix = f"Pin a torch of CUDA {lock.cuda}, take another base, or set cuda, the toolkit's pin and architectures."
        yield HostError(f"torch {torch} {built}, but the stack is for CUDA {lock.cuda}", fix)
    elif lock.toolkit != FROM_HOST and nvcc != runtime:
        yield HostError(
            f"torch {torch} is built for CUDA {runtime}, but nvcc is {nvcc or 'missing'}",
            f"Pin the toolkit to {runtime}.",
        )
    elif Version(lock.least_driver) < Version(driver := cuda.least_driver(lock.cuda)):
        yield HostError(
            f"CUDA {lock.cuda} does not run on driver {lock.least_driver}", f'Set least_driver = "{driver}".'
        )
    elif later := [cuda.dotted(one) for one in lock.architectures if cuda.target(one, lock.cuda) != one]:
        yield HostError(f"CUDA {lock.cuda} is not compiled for {', '.join(later)}", "Take that out of architectures.")


def disagreements(lock: Lockfile) -> Iterator[HostError]:
    torch, deepspeed, gcc = map(lock.version_of, ("torch", "deepspeed", "gxx_impl_linux-64"))
    if not (torch and deepspeed and gcc):
        yield HostError("a stack needs torch, deepspeed and gxx_impl_linux-64", 'Derive it from one: base = "cu130".')
        return
    yield from _cuda(lock, torch)
    if Version(torch) >= Version(CPP20_TORCH) and Version(deepspeed) < Version(CPP20_DEEPSPEED):
        message = f"DeepSpeed {deepspeed} builds its ops as C++17, and torch {torch} needs C++20"
        yield HostError(message, f"Pin deepspeed>={CPP20_DEEPSPEED}, or take a base with an older torch.")
    least, newest = cuda.least_gcc(torch), cuda.newest_gcc(lock.cuda)
    if not least <= Version(gcc).major <= newest:
        message = f"torch {torch} and nvcc {lock.cuda} need a gcc from {least} to {newest}, and it is {gcc}"
        yield HostError(message, f'Add conda = ["gxx_impl_linux-64={newest}"].')


def cautions(lock: Lockfile) -> Iterator[str]:
    if Version(lock.version_of("transformers") or "0").major >= 5:
        yield "transformers 5 crashes FastChat's worker on Llama models"
    if Version(lock.version_of("gradio") or "0").major >= 6:
        yield "gradio 6 breaks FastChat's web UI"
