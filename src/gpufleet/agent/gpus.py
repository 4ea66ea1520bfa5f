"""The driver and the cards, through NVML."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from functools import partial
from typing import Any, Callable

from . import processes
from .common import Json, T
from .layout import SERVICE_VARIABLE


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _optional(nvml: Any, query: Callable[[], T], default: T) -> T:
    """Many cards, and older drivers, lack a query. That is no fault."""
    try:
        return query()
    except (nvml.NVMLError, UnicodeError):
        return default


def _process(nvml: Any, entry: Any) -> Json:
    name = _optional(nvml, lambda: _text(nvml.nvmlSystemGetProcessName(entry.pid)), "")
    return {
        "name": name.partition(" ")[0].rpartition("/")[2],
        **processes.identify(entry.pid),
        "mib": None if entry.usedGpuMemory is None else entry.usedGpuMemory >> 20,
        "lineage": processes.lineage(entry.pid),
        "service": processes.inherited(SERVICE_VARIABLE, entry.pid),
    }


def _processes(nvml: Any, handle: Any) -> list[Json] | None:
    # Drivers before 510 have only the second.
    for query in ("nvmlDeviceGetComputeRunningProcesses_v3", "nvmlDeviceGetComputeRunningProcesses_v2"):
        with suppress(nvml.NVMLError, AttributeError):
            return [_process(nvml, entry) for entry in getattr(nvml, query)(handle)]
    return None


def _card(nvml: Any, index: int) -> Json:
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        mig = _optional(nvml, lambda: bool(nvml.nvmlDeviceGetMigMode(handle)[0]), False)
        # Only root may read the memory of a card in MIG mode.
        read_memory = partial(nvml.nvmlDeviceGetMemoryInfo, handle)
        memory = _optional(nvml, read_memory, nvml.c_nvmlMemory_t()) if mig else read_memory()
        uncorrected = (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
        return {
            "index": index,
            "uuid": _text(nvml.nvmlDeviceGetUUID(handle)),
            "name": _text(nvml.nvmlDeviceGetName(handle)),
            "capability": list(nvml.nvmlDeviceGetCudaComputeCapability(handle)),
            "total_mib": memory.total >> 20,
            "used_mib": memory.used >> 20,
            "mig": mig,
            "exclusive": _optional(nvml, lambda: bool(nvml.nvmlDeviceGetComputeMode(handle)), False),
            "ecc_errors": _optional(nvml, lambda: nvml.nvmlDeviceGetTotalEccErrors(handle, *uncorrected), 0),
            "processes": _processes(nvml, handle),
        }
    except nvml.NVMLError as error:
        return {"index": index, "error": str(error)}


def read() -> Json:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return {"error": "no NVIDIA driver is installed"}
    # Imported late: compiling it takes longer than all the rest of a probe on a host without a driver.
    import pynvml

    try:
        pynvml.nvmlInit()
        version = _text(pynvml.nvmlSystemGetDriverVersion())
        return {"version": version, "cards": [_card(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())]}
    except pynvml.NVMLError as error:
        return {"error": f"the NVIDIA driver does not start: {error}"}
