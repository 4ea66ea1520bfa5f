"""The driver and the GPUs, through NVML. A call to a sick GPU can hang, so each has a deadline."""

from __future__ import annotations

import time
from functools import partial
from typing import TYPE_CHECKING, Callable, Mapping, cast

from ..core import processes
from ..core.common import T, at_once
from ..core.layout import SERVICE_VARIABLE
from . import gpu_processes, kernel, nvml
from .nvml import Device, NvmlError

if TYPE_CHECKING:
    from ..protocol import readings

# nvml.h's enumerations, in their order.
COMPUTE_MODES: tuple[readings.ComputeMode, ...] = ("default", "exclusive", "prohibited", "exclusive")
FABRIC_STATES: tuple[readings.FabricState | None, ...] = (None, "not started", "in progress", "completed")
FABRIC_HEALTH: tuple[readings.FabricHealth | None, ...] = (None, "healthy", "unhealthy", "limited")
RECOVERY_ACTIONS: list[readings.Recovery] = ["none", "reset", "reboot", "drain", "reset", "drain", "reset", "reboot"]
DRIVER_FAULTS: dict[int, readings.DriverFault] = {
    nvml.ERROR_DRIVER_NOT_LOADED: "no module",
    nvml.ERROR_LIB_RM_VERSION_MISMATCH: "mismatch",
    nvml.ERROR_NO_PERMISSION: "denied",
    nvml.ERROR_GPU_IS_LOST: "lost",
}
UNSUPPORTED = (
    nvml.ERROR_NOT_SUPPORTED,
    nvml.ERROR_FUNCTION_NOT_FOUND,
    nvml.ERROR_INVALID_ARGUMENT,
    nvml.ERROR_ARGUMENT_VERSION_MISMATCH,
)
FIRST_WITH_FABRIC = (9, 0)
PROCESS_NAME_BYTES = 1024
SETTLE_SECONDS = 0.2


def optional(query: Callable[[], T], default: T) -> T:
    try:
        return query()
    except (NvmlError, UnicodeError):
        return default


def _supported(query: Callable[[], T]) -> T | None:
    """None where the GPU or the driver lacks the query, which is no fault. Other errors are raised."""
    try:
        return query()
    except NvmlError as error:
        if error.code in UNSUPPORTED:
            return None
        raise


def _process(pid: int, mib: int | None, draws: bool) -> readings.GpuProcess:
    command = optional(lambda: nvml.text("nvmlSystemGetProcessName", PROCESS_NAME_BYTES, pid), "")
    program = processes.identify(pid)
    return {
        "pid": pid,
        "name": program.get("name", command.partition(" ")[0].rpartition("/")[2]),
        "user": program.get("user", ""),
        "mib": mib,
        "lineage": processes.lineage(pid),
        "service": processes.inherited(SERVICE_VARIABLE, pid),
        "draws": draws,
    }


def processes_on(device: Device) -> list[readings.GpuProcess] | None:
    computing = gpu_processes.running(device, "Compute")
    if computing is None:
        return None
    drawing = gpu_processes.running(device, "Graphics") or {}
    return [_process(pid, mib, pid in drawing) for pid, mib in computing.items()]


def memory_of(device: Device) -> tuple[int, int, int]:
    """Its total, reserved and used bytes.

    Before driver 510 only the first version is there, and what it calls used includes any reserve.
    """
    second = _supported(lambda: nvml.record("nvmlDeviceGetMemoryInfo_v2", device, nvml.MemoryV2, 2))
    memory = second or _supported(lambda: nvml.record("nvmlDeviceGetMemoryInfo", device, nvml.Memory))
    if memory is None:  # it has no memory but the machine's, as GB10
        host = kernel.memory()
        return host["total"], 0, host["total"] - host["available"]
    reserved = second.reserved if second else 0
    # nvml.h says both that the second version's `used` includes the reserve, and that it does not.
    return memory.total, reserved, max(0, memory.total - memory.free - reserved)


def _unreadable(index: int, error: NvmlError) -> readings.Gpu:
    return {"index": index, "error": str(error), "unmeasured": error.code == nvml.ERROR_NO_PERMISSION}


def _silent(index: int, reason: str) -> readings.Gpu:
    return {"index": index, "error": f"NVML gave {reason}", "unmeasured": True}


def _identity(index: int, denied: set[int]) -> readings.Gpu:
    """Add the index to `denied` if the GPU may not even be opened."""
    try:
        device = nvml.device_at(index)
    except NvmlError as error:
        if error.code == nvml.ERROR_NO_PERMISSION:
            denied.add(index)
        return _unreadable(index, error)
    try:
        mig = optional(lambda: bool(nvml.numbers("nvmlDeviceGetMigMode", 2, device)[0]), False)
        uuid = nvml.text("nvmlDeviceGetUUID", nvml.DEVICE_UUID_V2_BUFFER_SIZE, device)
        name = nvml.text("nvmlDeviceGetName", nvml.DEVICE_NAME_V2_BUFFER_SIZE, device)
        major, minor = nvml.numbers("nvmlDeviceGetCudaComputeCapability", 2, device)
        # Only root may read the memory of a GPU in MIG mode.
        total, reserved, used = optional(lambda: memory_of(device), (0, 0, 0)) if mig else memory_of(device)
    except NvmlError as error:
        return _unreadable(index, error)
    return {
        "index": index,
        "uuid": uuid,
        "name": name,
        "pci": optional(lambda: nvml.record("nvmlDeviceGetPciInfo_v3", device, nvml.PciInfo).busId.decode(), ""),
        "capability": (major, minor),
        "mig": mig,
        "total_mib": total >> 20,
        "reserved_mib": reserved >> 20,
        "used_mib": used >> 20,
    }


def _nvlinks(device: Device) -> list[bool]:
    state_of = partial(nvml.number, "nvmlDeviceGetNvLinkState", device)
    states = [_supported(partial(state_of, link)) for link in range(nvml.NVLINK_MAX_LINKS)]
    return [bool(state) for state in states if state is not None]


def _on_nvswitch(device: Device) -> bool:
    """Whether a link ends at an NVSwitch. Only one that is up knows its far end."""
    far_end = partial(nvml.number, "nvmlDeviceGetNvLinkRemoteDeviceType", device)
    ends = (optional(partial(far_end, link), None) for link in range(nvml.NVLINK_MAX_LINKS))
    return nvml.NVLINK_DEVICE_TYPE_SWITCH in ends


def _fabric(device: Device) -> readings.Fabric | None:
    """None for a GPU that needs no registration with Fabric Manager. Each driver knows only some versions."""
    info = (
        _supported(lambda: nvml.record("nvmlDeviceGetGpuFabricInfoV", device, nvml.FabricInfoV3, 3))
        or _supported(lambda: nvml.record("nvmlDeviceGetGpuFabricInfoV", device, nvml.FabricInfoV2, 2))
        or _supported(lambda: nvml.record("nvmlDeviceGetGpuFabricInfo", device, nvml.FabricInfo))
    )
    state = FABRIC_STATES[info.state] if info else None
    if info is None or state is None:
        return None
    # The status means something only once it is completed.
    error = nvml.describe(info.status) if state == "completed" and info.status else None
    return {"state": state, "error": error, "health": FABRIC_HEALTH[getattr(info, "healthSummary", 0)]}


def _recovery(device: Device) -> readings.Recovery | None:
    """What the driver says that the GPU needs. As for DCGM, no value is no fault: the kernel log then speaks."""
    field = nvml.field(device, nvml.FI_DEV_GET_GPU_RECOVERY_ACTION)
    if field.nvmlReturn in (nvml.ERROR_RESET_REQUIRED, nvml.ERROR_GPU_IS_LOST):
        raise NvmlError(field.nvmlReturn)
    return None if field.nvmlReturn else RECOVERY_ACTIONS[int(field.value.uiVal)]


def _remap(device: Device) -> readings.Remap:
    _, _, pending, failed = nvml.numbers("nvmlDeviceGetRemappedRows", 4, device)
    return {"pending": bool(pending), "failed": bool(failed)}


def throttle_bits(device: Device) -> int:
    """A change of clocks can show as a hardware slowdown for a moment."""
    reasons = partial(nvml.long_number, "nvmlDeviceGetCurrentClocksThrottleReasons", device)
    bits = reasons()
    if bits & nvml.HW_SLOWDOWN:
        time.sleep(SETTLE_SECONDS)
        bits &= reasons() | ~nvml.HW_SLOWDOWN
    return bits


def _queries(device: Device, capability: tuple[int, int]) -> readings.GpuQueries:
    def number(function: str) -> int:
        return nvml.number(function, device)

    uncorrected = (nvml.MEMORY_ERROR_TYPE_UNCORRECTED, nvml.VOLATILE_ECC)
    return {
        "processes": lambda: processes_on(device),
        "display": lambda: bool(number("nvmlDeviceGetDisplayActive")),
        "compute_mode": lambda: COMPUTE_MODES[number("nvmlDeviceGetComputeMode")],
        "recovery": lambda: _recovery(device),
        "fabric": lambda: _fabric(device) if capability >= FIRST_WITH_FABRIC else None,
        "ecc_errors": lambda: nvml.long_number("nvmlDeviceGetTotalEccErrors", device, *uncorrected),
        "remap": lambda: _remap(device),
        "retirement_pending": lambda: bool(number("nvmlDeviceGetRetiredPagesPendingStatus")),
        "persistent": lambda: bool(number("nvmlDeviceGetPersistenceMode")),
        "throttle_bits": lambda: throttle_bits(device),
        "pcie_lanes": lambda: (number("nvmlDeviceGetCurrPcieLinkWidth"), number("nvmlDeviceGetMaxPcieLinkWidth")),
        "pcie_replays": lambda: number("nvmlDeviceGetPcieReplayCounter"),
        "power_limits": lambda: (
            number("nvmlDeviceGetEnforcedPowerLimit") // 1000,
            number("nvmlDeviceGetPowerManagementDefaultLimit") // 1000,
        ),
        "vbios": lambda: nvml.text("nvmlDeviceGetVbiosVersion", nvml.DEVICE_VBIOS_VERSION_BUFFER_SIZE, device),
        "nvlinks": lambda: _nvlinks(device),
        "on_nvswitch": lambda: _on_nvswitch(device),
    }


def _gpu(index: int, deadline: float, denied: set[int]) -> readings.Gpu:
    found, errors = at_once({"": partial(_identity, index, denied)}, deadline - time.monotonic())
    gpu = found.get("") or _silent(index, errors[""])
    if "error" in gpu:
        return gpu
    verdicts: readings.Gpu = {"index": index}

    def read(query: Callable[[], object]) -> object:
        """Two errors, from whichever reading, are the driver's verdict on the GPU."""
        try:
            return _supported(query)
        except NvmlError as error:
            if error.code == nvml.ERROR_RESET_REQUIRED:
                verdicts["recovery"] = "reset"
            elif error.code == nvml.ERROR_GPU_IS_LOST:
                verdicts["error"] = str(error)
            else:
                raise
        return None

    queries = cast("Mapping[str, Callable[[], object]]", _queries(nvml.device_at(index), gpu["capability"]))
    jobs = {name: partial(read, query) for name, query in queries.items()}
    values, unread = at_once(jobs, deadline - time.monotonic(), quick=True)
    answers = cast("readings.Gpu", {name: value for name, value in values.items() if value is not None})
    return {**gpu, "processes": None, **answers, **verdicts, "unread": unread}


def read(timeout: float) -> readings.Driver:
    deadline = time.monotonic() + timeout - 1
    try:
        nvml.library()
    except OSError:
        return {"error": "no NVIDIA driver is installed", "fault": "no library"}
    try:
        nvml.call("nvmlInitWithFlags", 0)
        version = nvml.text("nvmlSystemGetDriverVersion", nvml.SYSTEM_DRIVER_VERSION_BUFFER_SIZE)
        count = nvml.number("nvmlDeviceGetCount_v2")
    except NvmlError as error:
        return {"error": f"the NVIDIA driver does not start: {error}", "fault": DRIVER_FAULTS.get(error.code, "failed")}
    denied: set[int] = set()
    jobs = {str(index): partial(_gpu, index, deadline, denied) for index in range(count)}
    found, errors = at_once(jobs, deadline + 0.5 - time.monotonic(), quick=True)
    gpus = [found.get(name) or _silent(int(name), errors[name]) for name in jobs]
    # The count includes the GPUs that a container was not given.
    if 0 < len(denied) < count and kernel.in_container():
        gpus = [gpu for gpu in gpus if gpu["index"] not in denied]
    return {"version": version, "gpus": gpus}
