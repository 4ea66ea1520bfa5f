"""What drivers, toolkits, compilers and GPUs need of each other."""

from collections.abc import Iterable
from functools import cache
from typing import TypeVar

from packaging.version import Version

Capability = tuple[int, int]

# DeepSpeed builds these for no older GPU.
OPS_FROM_AMPERE = ("cutlass_ops", "inference_core_ops", "ragged_device_ops", "ragged_ops")

# From CUDA 11, a driver runs every later minor of its major (NVIDIA's "CUDA Compatibility").
_LEAST_DRIVER = {
    "10.0": "410.48",
    "10.1": "418.39",
    "10.2": "440.33",
    "11.0": "450.80.02",
    "12.0": "525",
    "13.0": "580",
}
BLACKWELL, BLACKWELL_DRIVER = (10, 0), "570"
# The first nvcc that can compile for each.
_FIRST_NVCC = {
    (8, 0): "11.0",
    (8, 6): "11.1",
    (8, 9): "11.8",
    (9, 0): "11.8",
    (10, 0): "12.8",
    (10, 3): "12.9",
    (12, 0): "12.8",
    (12, 1): "12.9",
}
# As each toolkit's crt/host_config.h has it.
_NEWEST_GCC = {"11.0": 9, "11.1": 10, "11.4": 11, "12.0": 12, "12.4": 13, "12.8": 14, "13.0": 15}
# As torch's headers have it. From 2.14 they need C++20, which gcc declares from 11.
_LEAST_GCC = {"1.0": 5, "2.3": 9, "2.14": 11}


T = TypeVar("T")


def _at(table: dict[str, T], version: str) -> T:
    reached = [value for first, value in table.items() if Version(first).release <= Version(version).release]
    return reached[-1] if reached else next(iter(table.values()))


def least_driver(cuda: str) -> str:
    return _at(_LEAST_DRIVER, cuda)


def newest_gcc(nvcc: str) -> int:
    return _at(_NEWEST_GCC, nvcc)


def least_gcc(torch: str) -> int:
    return _at(_LEAST_GCC, torch)


def runs(built: Iterable[Capability], gpu: Capability) -> bool:
    """Code for X.y runs on X.z, where z >= y."""
    return any(gpu[0] == major and gpu[1] >= minor for major, minor in built)


@cache
def target(gpu: Capability, nvcc: str) -> Capability | None:
    """The GPU's own architecture or, for an nvcc that predates it, the nearest whose code it runs."""
    known = [one for one, first in _FIRST_NVCC.items() if Version(first) <= Version(nvcc) and runs([one], gpu)]
    return max(known, default=None) if gpu in _FIRST_NVCC else gpu


def dotted(capability: Capability) -> str:
    return f"{capability[0]}.{capability[1]}"
