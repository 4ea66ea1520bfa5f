"""Published rates. A share of each is a floor, which shows a lone GPU or a whole fleet that is slow.

docs/burn-in.md lists them, and a test holds it to these.
"""

import re
from typing import NamedTuple

from gpufleet.snapshot.hardware import Gpu

FRYER, DCGM, AZURE = "gpu-fryer's README", "DCGM's diag-skus.yaml", "Azure's node health checks"


class Published(NamedTuple):
    value: float
    source: str
    is_firm: bool = True
    """False where healthy machines may be slower by their design, and it gives only a warning."""


# By a pattern for the whole name. The cut-down relatives of these GPUs have other names.
A100_SXM, A100_PCIE = "A100-SXM4-(40|80)GB", "A100-PCIE-40GB|A100 80GB PCIe"
H100_SXM, H200 = "H100 80GB HBM3", "H200"
BY_NAME = {
    "matmul_bf16": (FRYER, {A100_SXM: 270, A100_PCIE: 224, f"{H100_SXM}|{H200}": 730}),
    "memory_copy": (
        DCGM,
        {
            "V100-.*": 607,
            "T4": 183,
            "A10G": 362,
            "L4": 198,
            "L40S": 525,
            "A100-(PCIE|SXM4)-40GB": 969,
            "A100 80GB PCIe": 1121,
            "A100-SXM4-80GB": 1173,
            H100_SXM: 1905,
            "H100 NVL": 2043,
            "H200( NVL)?": 2212,
            "B200": 4072,
        },
    ),
}
BY_NAME["matmul_sustained"] = BY_NAME["matmul_bf16"]
# Behind NVSwitches. The all-reduce is of eight.
ON_SWITCHES = {
    "peer_copy": (AZURE, {A100_SXM: 238, f"{H100_SXM}|{H200}": 335}),
    "all_reduce": (AZURE, {A100_SXM: 228, H100_SXM: 460, H200: 431}),
}
# GB/s over 16 lanes, by PCIe generation.
HOST_COPIES = {3: 9, 4: 21, 5: 48}
# 180 of 200 Gb/s, and 360 of 400.
LINE_SHARE = 0.9


def published(name: str, gpus: tuple[Gpu, ...], generation: int | None) -> Published | None:
    """`generation` is the highest that the GPU and its slot have."""
    if name in ("host_to_device", "device_to_host"):
        lanes, rate = gpus[0].pcie_lanes, HOST_COPIES.get(generation or 0)
        return Published(rate * lanes[1] / 16, AZURE, is_firm=False) if rate and lanes else None
    switched = all(gpu.on_nvswitch and gpu.name == gpus[0].name for gpu in gpus) and len(gpus) in (2, 8)
    table = ON_SWITCHES if switched and (name == "peer_copy" or len(gpus) == 8) else BY_NAME
    source, rates = table.get(name, ("", {}))
    model = re.sub("^(NVIDIA|Tesla) ", "", gpus[0].name)
    return next((Published(rate, source) for pattern, rate in rates.items() if re.fullmatch(pattern, model)), None)


def of_links(gbps: float) -> Published:
    return Published(LINE_SHARE * gbps / 8, f"{AZURE}, for links of {gbps:g} Gb/s", is_firm=False)
