"""What a check is written with."""

from gpufleet.validation.findings import Finding, Measurement, blocked, fail, ok, skip, unknown, warn
from gpufleet.validation.host import Group, Host
from gpufleet.validation.registry import Ran, check
from gpufleet.validation.view import DriverInfo, GpuInfo, ServiceInfo

__all__ = [
    "DriverInfo",
    "Finding",
    "GpuInfo",
    "Group",
    "Host",
    "Measurement",
    "Ran",
    "ServiceInfo",
    "blocked",
    "check",
    "fail",
    "ok",
    "skip",
    "unknown",
    "warn",
]
