"""The driver and the cards, through NVML."""

from __future__ import annotations

import ctypes
from typing import Any

from .common import Json


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _card(nvml: Any, index: int) -> Json:
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
        card = {
            "index": index,
            "uuid": _text(nvml.nvmlDeviceGetUUID(handle)),
            "name": _text(nvml.nvmlDeviceGetName(handle)),
            "capability": list(nvml.nvmlDeviceGetCudaComputeCapability(handle)),
            "total_mib": memory.total >> 20,
            "used_mib": memory.used >> 20,
        }
    except nvml.NVMLError as error:
        return {"index": index, "error": str(error)}
    try:
        card["mig"] = bool(nvml.nvmlDeviceGetMigMode(handle)[0])
    except nvml.NVMLError:  # most cards and older drivers have no MIG
        card["mig"] = False
    return card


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
