"""Whether a resolved lock's torch, CUDA, compiler and DeepSpeed work together. Their metadata does not say."""

import re
from collections.abc import Iterator
from itertools import islice

from packaging.version import Version

from gpufleet.agent.actions.cuda_home import FROM_HOST
from gpufleet.agent.core.common import HostError
from gpufleet.stacks import cuda
from gpufleet.stacks.lock import Lockfile

# Earlier releases of DeepSpeed compile their ops as C++17, which this torch's headers refuse.
CPP20_TORCH, CPP20_DEEPSPEED = "2.14", "0.19.5"


def _minor(lock: Lockfile, pattern: str) -> str | None:
    """Of those packages. The toolkit may bring a runtime beside torch's, so one that is not the stack's comes first."""
    versions = [package.version for package in [*lock.pypi, *lock.conda] if re.fullmatch(pattern, package.name)]
    return min((".".join(one.split(".")[:2]) for one in versions), key=lambda minor: minor == lock.cuda, default=None)


def _torch_and_cuda(lock: Lockfile, torch: str) -> Iterator[HostError]:
    # torch pins the runtime that it was built with.
    runtime = _minor(lock, r"nvidia-cuda-runtime(-cu\d+)?")
    nvcc = _minor(lock, "nvidia-cuda-nvcc|cuda-nvcc-tools")
    if runtime != lock.cuda:
        built = f"is built for CUDA {runtime}" if runtime else "brings no CUDA runtime"
        fix = f"Pin a torch of CUDA {lock.cuda}, take another base, or set cuda, the toolkit's pin and architectures."
        yield HostError(f"torch {torch} {built}, but the stack is for CUDA {lock.cuda}", fix)
    elif lock.toolkit not in (None, FROM_HOST) and nvcc != runtime:
        yield HostError(
            f"torch {torch} is built for CUDA {runtime}, but nvcc is {nvcc or 'missing'}",
            f"Pin the toolkit to {runtime}.",
        )


def _cuda(lock: Lockfile, version: str, least_driver: str) -> Iterator[HostError]:
    if torch := lock.version_of("torch"):
        yield from _torch_and_cuda(lock, torch)
    elif (found := _minor(lock, "cuda-version")) not in (None, version):
        message = f"the conda packages are for CUDA {found}, but the stack is for CUDA {version}"
        yield HostError(message, f'Add conda = ["cuda-version={version}"].')
    if Version(least_driver) < Version(driver := cuda.least_driver(version)):
        yield HostError(f"CUDA {version} does not run on driver {least_driver}", f'Set least_driver = "{driver}".')
    if not lock.architectures:
        yield HostError("the stack has CUDA, and names no architectures", "List those that its code is compiled for.")
    if later := [cuda.dotted(one) for one in lock.architectures if cuda.target(one, version) != one]:
        yield HostError(f"CUDA {version} is not compiled for {', '.join(later)}", "Take that out of architectures.")


def disagreements(lock: Lockfile) -> Iterator[HostError]:
    """Each rule holds only among the parts that the stack has."""
    torch, deepspeed, gcc = map(lock.version_of, ("torch", "deepspeed", "gxx_impl_linux-64"))
    if lock.deepspeed_ops and not (torch and deepspeed and gcc):
        message = "a stack with deepspeed_ops needs torch, deepspeed and gxx_impl_linux-64"
        yield HostError(message, 'Derive it from one that has them: base = "cu130".')
        return
    if lock.cuda and lock.least_driver:
        yield from islice(_cuda(lock, lock.cuda, lock.least_driver), 1)  # the others may follow from the first
    if torch and deepspeed and Version(torch) >= Version(CPP20_TORCH) and Version(deepspeed) < Version(CPP20_DEEPSPEED):
        message = f"DeepSpeed {deepspeed} builds its ops as C++17, and torch {torch} needs C++20"
        yield HostError(message, f"Pin deepspeed>={CPP20_DEEPSPEED}, or take a base with an older torch.")
    if torch and gcc and lock.cuda and lock.toolkit:
        least, newest = cuda.least_gcc(torch), cuda.newest_gcc(lock.cuda)
        if not least <= Version(gcc).major <= newest:
            message = f"torch {torch} and nvcc {lock.cuda} need a gcc from {least} to {newest}, and it is {gcc}"
            yield HostError(message, f'Add conda = ["gxx_impl_linux-64={newest}"].')


def cautions(lock: Lockfile) -> Iterator[str]:
    if "fastchat_worker" in lock.runnable_kinds and Version(lock.version_of("transformers") or "0").major >= 5:
        yield "transformers 5 crashes FastChat's worker on Llama models"
    if "fastchat_web" in lock.runnable_kinds and Version(lock.version_of("gradio") or "0").major >= 6:
        yield "gradio 6 breaks FastChat's web UI"
