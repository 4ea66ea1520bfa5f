"""The driver and the GPUs, through NVML. A call to a sick GPU can hang, so each has a deadline."""

from __future__ import annotations

import ctypes
import time
from functools import partial
from typing import Any, Callable

from ..core import processes
from ..core.common import Json, T, at_once
from ..core.layout import SERVICE_VARIABLE
from . import gpu_processes, kernel

# nvml.h's enumerations, in their order.
COMPUTE_MODES = ("default", "exclusive", "prohibited", "exclusive")
FABRIC_STATES = (None, "not started", "in progress", "completed")
FABRIC_HEALTH = (None, "healthy", "unhealthy", "limited")
RECOVERY_ACTIONS = ("none", "reset", "reboot", "drain", "reset", "drain", "reset", "reboot")
FIRST_WITH_FABRIC = [9, 0]
SETTLE_SECONDS = 0.2


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _optional(nvml: Any, query: Callable[[], T], default: T) -> T:
    try:
        return query()
    except (nvml.NVMLError, UnicodeError):
        return default


def _supported(nvml: Any, query: Callable[[], T]) -> T | None:
    """None where the GPU or the driver lacks the query, which is no fault. Other errors are raised."""
    try:
        return query()
    except (
        nvml.NVMLError_NotSupported,
        nvml.NVMLError_FunctionNotFound,
        nvml.NVMLError_InvalidArgument,
        nvml.NVMLError_ArgumentVersionMismatch,
    ):
        return None


def _process(nvml: Any, pid: int, mib: int | None) -> Json:
    name = _optional(nvml, lambda: _text(nvml.nvmlSystemGetProcessName(pid)), "")
    return {
        "name": name.partition(" ")[0].rpartition("/")[2],
        **processes.identify(pid),
        "mib": mib,
        "lineage": processes.lineage(pid),
        "service": processes.inherited(SERVICE_VARIABLE, pid),
    }


def _processes(nvml: Any, handle: Any) -> list[Json] | None:
    computing = gpu_processes.running(handle, "Compute")
    if computing is None:
        return None
    drawing = gpu_processes.running(handle, "Graphics") or {}
    return [{**_process(nvml, pid, mib), "draws": pid in drawing} for pid, mib in computing.items()]


def _memory(nvml: Any, handle: Any) -> Json:
    """Before driver 510 only the first version is there, and what it calls used includes any reserve."""
    read = partial(nvml.nvmlDeviceGetMemoryInfo, handle)
    memory = _supported(nvml, partial(read, nvml.nvmlMemory_v2)) or _supported(nvml, read)
    if memory is None:  # it has no memory but the machine's, as GB10
        host = kernel.memory()
        return {"total_mib": host["total"] >> 20, "used_mib": (host["total"] - host["available"]) >> 20}
    reserved = getattr(memory, "reserved", 0)
    # nvml.h says both that the second version's `used` includes the reserve, and that it does not.
    used = max(0, memory.total - memory.free - reserved)
    return {"total_mib": memory.total >> 20, "reserved_mib": reserved >> 20, "used_mib": used >> 20}


def _identity(nvml: Any, index: int) -> Json:
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
    except nvml.NVMLError as error:
        denied = error.value == nvml.NVML_ERROR_NO_PERMISSION
        return {"error": str(error), "unmeasured": denied, "denied": denied}
    try:
        mig = _optional(nvml, lambda: bool(nvml.nvmlDeviceGetMigMode(handle)[0]), False)
        return {
            "uuid": _text(nvml.nvmlDeviceGetUUID(handle)),
            "name": _text(nvml.nvmlDeviceGetName(handle)),
            "pci": _optional(nvml, lambda: _text(nvml.nvmlDeviceGetPciInfo(handle).busId), ""),
            "capability": list(nvml.nvmlDeviceGetCudaComputeCapability(handle)),
            "mig": mig,
            # Only root may read the memory of a GPU in MIG mode.
            **(_optional(nvml, lambda: _memory(nvml, handle), {}) if mig else _memory(nvml, handle)),
        }
    except nvml.NVMLError as error:
        return {"error": str(error), "unmeasured": error.value == nvml.NVML_ERROR_NO_PERMISSION}


def _nvlinks(nvml: Any, handle: Any) -> list[bool]:
    links = range(nvml.NVML_NVLINK_MAX_LINKS)
    states = [_supported(nvml, partial(nvml.nvmlDeviceGetNvLinkState, handle, link)) for link in links]
    return [bool(state) for state in states if state is not None]


def _on_nvswitch(nvml: Any, handle: Any) -> bool:
    """Only a link that is up knows its far end."""
    far_end = partial(nvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle)
    ends = (_optional(nvml, partial(far_end, link), None) for link in range(nvml.NVML_NVLINK_MAX_LINKS))
    return nvml.NVML_NVLINK_DEVICE_TYPE_SWITCH in ends


def _fabric(nvml: Any, handle: Any) -> Json | None:
    """None for a GPU that needs no registration with Fabric Manager. Each driver knows only some versions."""
    for query, info in (
        (nvml.nvmlDeviceGetGpuFabricInfoV, nvml.c_nvmlGpuFabricInfo_v3_t()),
        (nvml.nvmlDeviceGetGpuFabricInfoV, nvml.c_nvmlGpuFabricInfo_v2_t()),
        (nvml.nvmlDeviceGetGpuFabricInfo, nvml.c_nvmlGpuFabricInfo_t()),
    ):
        if _supported(nvml, partial(query, handle, ctypes.byref(info))) is not None:
            state = FABRIC_STATES[info.state]
            # The status means something only once it is completed.
            error = str(nvml.NVMLError(info.status)) if state == "completed" and info.status else None
            health = FABRIC_HEALTH[getattr(info, "healthSummary", 0)]
            return {"state": state, "error": error, "health": health} if state else None
    return None


def _recovery(nvml: Any, handle: Any) -> str | None:
    """As for DCGM, a field that has no value is no fault. The kernel log then speaks for the GPU."""
    (field,) = nvml.nvmlDeviceGetFieldValues(handle, [nvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    if field.nvmlReturn in (nvml.NVML_ERROR_RESET_REQUIRED, nvml.NVML_ERROR_GPU_IS_LOST):
        raise nvml.NVMLError(field.nvmlReturn)
    return None if field.nvmlReturn else str(RECOVERY_ACTIONS[field.value.uiVal])


def _throttle_bits(nvml: Any, handle: Any) -> int:
    """A change of clocks can show as a hardware slowdown for a moment."""
    bits: int = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
    if bits & nvml.nvmlClocksThrottleReasonHwSlowdown:
        time.sleep(SETTLE_SECONDS)
        bits &= nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle) | ~nvml.nvmlClocksThrottleReasonHwSlowdown
    return bits


def _readings(nvml: Any, handle: Any) -> dict[str, Callable[[], Any]]:
    uncorrected = (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
    return {
        "processes": lambda: _processes(nvml, handle),
        "display": lambda: bool(nvml.nvmlDeviceGetDisplayActive(handle)),
        "compute_mode": lambda: COMPUTE_MODES[nvml.nvmlDeviceGetComputeMode(handle)],
        "recovery": lambda: _recovery(nvml, handle),
        "fabric": lambda: _fabric(nvml, handle),
        "ecc_errors": lambda: nvml.nvmlDeviceGetTotalEccErrors(handle, *uncorrected),
        "remap": lambda: dict(zip(("pending", "failed"), map(bool, nvml.nvmlDeviceGetRemappedRows(handle)[2:]))),
        "retirement_pending": lambda: bool(nvml.nvmlDeviceGetRetiredPagesPendingStatus(handle)),
        "persistent": lambda: bool(nvml.nvmlDeviceGetPersistenceMode(handle)),
        "throttle_bits": lambda: _throttle_bits(nvml, handle),
        "pcie_lanes": lambda: [nvml.nvmlDeviceGetCurrPcieLinkWidth(handle), nvml.nvmlDeviceGetMaxPcieLinkWidth(handle)],
        "nvlinks": lambda: _nvlinks(nvml, handle),
        "on_nvswitch": lambda: _on_nvswitch(nvml, handle),
    }


def _gpu(nvml: Any, index: int, deadline: float) -> Json:
    found, errors = at_once({"": partial(_identity, nvml, index)}, deadline - time.monotonic())
    gpu = {"index": index, **found.get("", {"error": f"NVML gave {errors.get('')}", "unmeasured": True})}
    if "error" in gpu:
        return gpu
    verdicts: Json = {}

    def read(query: Callable[[], Any]) -> Any:
        """Two errors, from whichever reading, are the driver's verdict on the GPU."""
        try:
            return _supported(nvml, query)
        except nvml.NVMLError_ResetRequired:
            verdicts["recovery"] = "reset"
        except nvml.NVMLError_GpuIsLost as error:
            verdicts["error"] = str(error)
        return None

    readings = _readings(nvml, nvml.nvmlDeviceGetHandleByIndex(index))
    if gpu["capability"] < FIRST_WITH_FABRIC:
        del readings["fabric"]
    jobs = {name: partial(read, query) for name, query in readings.items()}
    values, unread = at_once(jobs, deadline - time.monotonic(), quick=True)
    return {
        **gpu,
        "processes": None,
        **{name: value for name, value in values.items() if value is not None},
        **verdicts,
        "unread": unread,
    }


def _own(gpus: list[Json]) -> list[Json]:
    """The count includes the GPUs that a container was not given."""
    given = [gpu for gpu in gpus if not gpu.pop("denied", False)]
    return given if given and len(given) < len(gpus) and kernel.in_container() else gpus


def read(timeout: float) -> Json:
    deadline = time.monotonic() + timeout - 1
    try:
        ctypes.CDLL(gpu_processes.LIBRARY)
    except OSError:
        return {"error": "no NVIDIA driver is installed", "fault": "no library"}
    # Imported late: compiling it takes longer than all the rest of a probe on a host without a driver.
    import pynvml

    try:
        pynvml.nvmlInit()
        version, count = _text(pynvml.nvmlSystemGetDriverVersion()), pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        faults = {
            pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "no module",
            pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "mismatch",
            pynvml.NVML_ERROR_NO_PERMISSION: "denied",
            pynvml.NVML_ERROR_GPU_IS_LOST: "lost",
        }
        return {"error": f"the NVIDIA driver does not start: {error}", "fault": faults.get(error.value, "failed")}
    gpus, errors = at_once(
        {str(index): partial(_gpu, pynvml, index, deadline) for index in range(count)},
        deadline + 0.5 - time.monotonic(),
        quick=True,
    )
    silent = [
        {"index": int(index), "error": f"NVML gave {error}", "unmeasured": True} for index, error in errors.items()
    ]
    return {"version": version, "gpus": _own(sorted([*gpus.values(), *silent], key=lambda gpu: gpu["index"]))}
