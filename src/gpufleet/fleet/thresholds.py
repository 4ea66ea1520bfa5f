"""What the checks measure against. A host's `thresholds` overrides any of them."""

from typing import Annotated

from pydantic import Field

from gpufleet.agent.probe import xids
from gpufleet.settings import Settings

Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(gt=0, le=1)]
Number = Annotated[int, Field(ge=0)]


class Thresholds(Settings):
    disk_fail_gb: Amount = Field(
        default=1, description="Free disk. Our choice: TorchServe unpacks every model at each start"
    )
    disk_warn_gb: Amount = Field(default=5, description="Free disk beyond what a planned install needs. Our choice")
    memory_fail_gb: Amount = Field(default=0.5, description="Available RAM. Our choice: a small worker needs 0.9 GB")
    memory_warn_gb: Amount = Field(default=2, description="Available RAM. Our choice")
    shm_gb: Amount = Field(
        default=1, description="Room in /dev/shm. NCCL's troubleshooting guide starts containers with 1 GB"
    )
    open_files: Number = Field(default=1024, description="The soft limit. It is the kernel's and systemd's default")
    open_files_warn_share: Amount = Field(default=0.8, description="The share of that limit in use. Our choice")
    processes: Number = Field(
        default=4096, description="The soft limit, which counts threads. It is RHEL 7's default for users"
    )
    locked_memory_gb: Amount = Field(
        default=64,
        description="The soft limit on hosts with InfiniBand. NCCL's troubleshooting guide asks for unlimited",
    )
    gpus: Number | None = Field(
        default=None, description="The host's GPUs. Default: as on the PCI bus and at the last deploy"
    )
    gpu_name: str | None = Field(
        default=None,
        pattern="[A-Za-z0-9]",
        description='Words that the name of each GPU has, such as "H100" or "A100 SXM4", as it was ordered',
    )
    gpu_memory_gb: Amount | None = Field(
        default=None, description="Of each GPU, as it is sold. The driver may show up to 5% less"
    )
    ecc_errors: Number = Field(
        default=0, description="Uncorrected ECC errors since the driver started. DCGM fails on any"
    )
    fatal_xids: list[Number] = Field(
        default=xids.numbers(fatal=True),
        description="The Xids that DCGM fails on, or for which NVIDIA's catalogue wants a reset. 144 to 150 count only "
        "if they say Fatal, and 154 if it asks for a reset or a reboot",
    )
    reset_xids: list[Number] = Field(
        default=sorted([*xids.numbers(fatal=True), *xids.numbers(fatal=False)]),
        description="Those of these that are not fatal give a warning",
    )
    throttle_bits: Number = Field(
        default=0x8 | 0x40 | 0x80, description="NVML's hardware slowdown, thermal and power brake bits"
    )
    pcie_lanes: Number | None = Field(default=None, description="Of each GPU. Default: as its siblings have")
    nvlinks: Number | None = Field(default=None, description="That are up, on each GPU. Default: as its siblings have")
    rdma_ports: Number | None = Field(
        default=None, description="That are up for jobs: on InfiniBand if the host has it, or else on RoCE"
    )
    rdma_gbps: Amount | None = Field(default=None, description="Of those ports, in Gb/s. Default: as its siblings have")
    host_ecc_errors: Number = Field(
        default=100, description="Corrected errors of the host's memory since the boot. sichek warns from as many"
    )
    clock_seconds: Amount = Field(default=2, description="How far the clock may be off. Our choice")
    slow_warn_share: Share = Field(
        default=0.05, description="How far a rate may be below its peers'. SuperBench documents this tolerance"
    )
    slow_fail_share: Share = Field(default=0.1, description="The same for a failure, as gpu-fryer has it")
    slow_tcp_share: Share = Field(
        default=0.5, description="Both, for an all-reduce over TCP, whose rate varies widely. DLRover has this rule"
    )
    floor_share: Amount = Field(
        default=0.65,
        description="The share of a [published rate](burn-in.md#floors) that is its floor; 0 for none. Our choice",
    )
