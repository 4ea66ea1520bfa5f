"""What a probe reads of the machine around the GPUs. snapshot/platform.py says what the keys mean."""

from typing import TypedDict


class RdmaPort(TypedDict):
    device: str
    port: int
    board: str
    firmware: str
    pci: str | None
    link_layer: str
    state: str
    physical_state: str
    gbps: float
    role: str | None
    has_traffic: bool
    errors: dict[str, int]


class PciDevice(TypedDict):
    above: list[str]
    numa_node: int | None
    lanes: tuple[int, int] | None
    errors: dict[str, int]
    redirects: bool | None


class MemoryErrors(TypedDict):
    controller: str
    corrected: int
    uncorrected: int
    modules: list[str]


class Clock(TypedDict):
    began: float
    ended: float
    synchronized: bool | None


class Platform(TypedDict):
    virtual: bool
    numa_nodes: dict[str, bool]
    peer_memory: str | None
    memory_errors: list[MemoryErrors]
