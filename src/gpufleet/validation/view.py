"""The public, read-only view of a host that a site's checks get. docs/checks.md explains each field.

It holds only plain values, so the snapshot and the plan can change behind it, and no environment or command line,
which may hold secrets.
"""

from dataclasses import dataclass
from typing import Literal

from gpufleet.plan.model import HostPlan
from gpufleet.services.base import PlannedService
from gpufleet.snapshot.hardware import Gpu
from gpufleet.snapshot.host import Snapshot


@dataclass(frozen=True)
class DriverInfo:
    version: str | None
    error: str | None


@dataclass(frozen=True)
class GpuInfo:
    index: int
    error: str | None
    name: str
    uuid: str
    pci: str
    capability: tuple[int, int]
    total_mib: int
    used_mib: int
    mig: bool
    ecc_errors: int | None
    pcie_lanes: int | None
    nvlinks: int
    services: tuple[str, ...]


@dataclass(frozen=True)
class ServiceInfo:
    name: str
    kind: str
    state: Literal["running", "starting", "restarting", "stopped"]
    port: int
    url: str | None
    gpus: tuple[int, ...]
    models: tuple[str, ...]
    uptime: float | None


def driver_info(snapshot: Snapshot) -> DriverInfo:
    driver = snapshot.driver
    return DriverInfo(None if driver.error else driver.version, driver.error)


def gpu_info(gpu: Gpu, plan: HostPlan) -> GpuInfo:
    return GpuInfo(
        index=gpu.index,
        error=gpu.error,
        name=gpu.name,
        uuid=gpu.uuid,
        pci=gpu.pci,
        capability=gpu.capability,
        total_mib=gpu.total_mib,
        used_mib=gpu.used_mib,
        mig=gpu.mig,
        ecc_errors=gpu.ecc_errors,
        pcie_lanes=gpu.pcie_lanes[0] if gpu.pcie_lanes else None,
        nvlinks=sum(gpu.nvlinks),
        services=tuple(one.name for one in plan.services if any(own.index == gpu.index for own in one.gpus)),
    )


def service_info(service: PlannedService, snapshot: Snapshot) -> ServiceInfo:
    seen = snapshot.services.get(service.name)
    state = seen.state if seen else "running" if service.listener else "stopped"
    return ServiceInfo(
        name=service.name,
        kind=service.spec.kind,
        state="starting" if state == "running" and not service.listener else state,
        port=service.port,
        url=service.url if service.address else None,
        gpus=tuple(gpu.index for gpu in service.gpus),
        models=tuple(ref.model for ref in service.spec.model_refs()),
        uptime=seen.uptime if seen else None,
    )
