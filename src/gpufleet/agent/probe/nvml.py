"""NVIDIA's management library, through ctypes. Names, numbers and layouts are those of nvml.h.

NVIDIA's own binding, pynvml, takes about as long to compile as the rest of a probe takes to run. A test compares the
two. To read something more, call `number`, `numbers` or `text` with the function's name.
"""

from __future__ import annotations

import ctypes
from ctypes import Structure, byref, c_char, c_char_p, c_int64, c_uint, c_uint8, c_uint64, c_void_p
from functools import lru_cache
from typing import TypeVar

LIBRARY = "libnvidia-ml.so.1"

CLOCK_SM = 1
DEVICE_NAME_V2_BUFFER_SIZE = 96
DEVICE_PART_NUMBER_BUFFER_SIZE = 80
DEVICE_SERIAL_BUFFER_SIZE = 30
DEVICE_UUID_V2_BUFFER_SIZE = 96
DEVICE_VBIOS_VERSION_BUFFER_SIZE = 32
SYSTEM_DRIVER_VERSION_BUFFER_SIZE = 80
ERROR_INVALID_ARGUMENT = 2
ERROR_NOT_SUPPORTED = 3
ERROR_NO_PERMISSION = 4
ERROR_DRIVER_NOT_LOADED = 9
ERROR_FUNCTION_NOT_FOUND = 13
ERROR_GPU_IS_LOST = 15
ERROR_RESET_REQUIRED = 16
ERROR_LIB_RM_VERSION_MISMATCH = 18
ERROR_ARGUMENT_VERSION_MISMATCH = 25
FI_DEV_GET_GPU_RECOVERY_ACTION = 230
MEMORY_ERROR_TYPE_CORRECTED = 0
MEMORY_ERROR_TYPE_UNCORRECTED = 1
NVLINK_DEVICE_TYPE_SWITCH = 2
NVLINK_ERROR_DL_REPLAY = 0
NVLINK_ERROR_DL_CRC_DATA = 3
NVLINK_MAX_LINKS = 36
TEMPERATURE_GPU = 0
VOLATILE_ECC = 0
HW_SLOWDOWN = 0x8

Device = c_void_p
Record = TypeVar("Record", bound=Structure)


class PciInfo(Structure):
    _fields_ = [
        ("busIdLegacy", c_char * 16),
        *((name, c_uint) for name in ("domain", "bus", "device", "pciDeviceId", "pciSubSystemId")),
        ("busId", c_char * 32),
    ]


class Memory(Structure):
    _fields_ = [(name, c_uint64) for name in ("total", "free", "used")]


class MemoryV2(Structure):
    _fields_ = [("version", c_uint), *((name, c_uint64) for name in ("total", "reserved", "free", "used"))]


class Utilization(Structure):
    _fields_ = [("gpu", c_uint), ("memory", c_uint)]


class FabricInfo(Structure):
    _fields_ = [("clusterUuid", c_uint8 * 16), ("status", c_uint), ("cliqueId", c_uint), ("state", c_uint)]


class FabricInfoV2(Structure):
    _fields_ = [("version", c_uint), *FabricInfo._fields_, ("healthMask", c_uint)]


class FabricInfoV3(Structure):
    _fields_ = [*FabricInfoV2._fields_, ("healthSummary", c_uint8)]


class Value(ctypes.Union):
    _fields_ = [("uiVal", c_uint), ("ullVal", c_uint64)]


class FieldValue(Structure):
    _fields_ = [
        *(("fieldId", c_uint), ("scopeId", c_uint), ("timestamp", c_int64), ("latencyUsec", c_int64)),
        *(("valueType", c_uint), ("nvmlReturn", c_uint), ("value", Value)),
    ]


class NvmlError(Exception):
    def __init__(self, code: int) -> None:
        super().__init__(describe(code))
        self.code = code


@lru_cache(maxsize=None)
def library() -> ctypes.CDLL:
    """Raises OSError on a host without a driver."""
    loaded = ctypes.CDLL(LIBRARY)
    if hasattr(loaded, "nvmlErrorString"):
        loaded.nvmlErrorString.restype = c_char_p
    return loaded


@lru_cache(maxsize=None)
def describe(code: int) -> str:
    """The library's own words for an error."""
    words = library().nvmlErrorString(code) if hasattr(library(), "nvmlErrorString") else None
    return words.decode(errors="replace") if words else f"NVML error {code}"


def call(function: str, *arguments: object) -> None:
    """Call a function of the library, which an older driver may lack."""
    found = getattr(library(), function, None)
    code = found(*arguments) if found else ERROR_FUNCTION_NOT_FOUND
    if code:
        raise NvmlError(code)


def numbers(function: str, count: int, *arguments: object) -> list[int]:
    """Call a function whose last `count` arguments are where it puts ints."""
    results = [c_uint() for _ in range(count)]
    call(function, *arguments, *map(byref, results))
    return [result.value for result in results]


def number(function: str, *arguments: object) -> int:
    return numbers(function, 1, *arguments)[0]


def long_number(function: str, *arguments: object) -> int:
    result = c_uint64()
    call(function, *arguments, byref(result))
    return result.value


def text(function: str, size: int, *arguments: object) -> str:
    """Call a function whose last arguments are a buffer and its size."""
    buffer = ctypes.create_string_buffer(size)
    call(function, *arguments, buffer, size)
    return buffer.value.decode(errors="replace")


def record(function: str, device: Device, layout: type[Record], version: int = 0) -> Record:
    """Call a function that fills a struct. One with several versions first reads which it was given."""
    result = layout(version=version << 24 | ctypes.sizeof(layout)) if version else layout()
    call(function, device, byref(result))
    return result


def field(device: Device, field_id: int) -> FieldValue:
    result = FieldValue(fieldId=field_id)
    call("nvmlDeviceGetFieldValues", device, 1, byref(result))
    return result


def device_with(uuid: str) -> Device:
    device = Device()
    call("nvmlDeviceGetHandleByUUID", uuid.encode(), byref(device))
    return device


def device_at(index: int) -> Device:
    device = Device()
    call("nvmlDeviceGetHandleByIndex_v2", index, byref(device))
    return device
