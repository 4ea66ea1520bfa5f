"""What a burn-in finds."""

from typing_extensions import TypedDict

from .results import Ranks, ScriptResult


class Timed(TypedDict):
    rate: float
    """In TFLOPS or GB/s."""
    fault: str | None
    """How a result was wrong."""


class TimedPair(Timed):
    source: int
    target: int
    """The positions of the GPUs among those that were tried."""
    direct: bool


class Memtest(TypedDict):
    tested: int
    total: int
    fault: str | None


class Run(ScriptResult, total=False):
    """One process of scripts/load.py."""

    device: str
    """The type of torch device that it really ran on."""
    is_bound: bool
    """It ran on the CPUs beside its GPU."""
    rates: dict[str, Timed]
    pairs: list[TimedPair]
    memtest: Memtest
    unsupported: dict[str, str]
    errors: dict[str, str]
    """By test. None follows the first."""


class Reduction(Ranks, total=False):
    uuids: list[str]
    taken: str
    """Why the host turned out not to be idle."""
    transport: str | None
    """NCCL's name for its network, or gloo."""
    gpudirect: bool | None


class Sample(TypedDict):
    """None where the GPU does not tell."""

    seconds: float
    celsius: int | None
    watts: int | None
    mhz: int | None
    slowdowns: int | None
    """NVML's bits."""


class Sensors(TypedDict):
    samples: list[Sample]
    """While all GPUs were under load together."""
    slowdowns: dict[str, int]
    """The bits that were seen more than once, by stage: alone or together."""
    generation: tuple[int, int] | None
    """Of its PCIe link: the highest that was seen, and the highest that it and its slot have."""
    lanes: int | None
    before: dict[str, int]
    after: dict[str, int]
    """Its error counters."""


class LoadedGpu(TypedDict):
    uuid: str
    capability: tuple[int, int]
    used_mib: int
    """While it was idle."""
    pci: str
    """As the kernel writes it."""


class BurnIn(TypedDict):
    tests: list[str]
    taken: dict[str, str]
    """Who holds each GPU that turned out to be in use."""
    uuids: list[str]
    """The others."""
    alone: dict[str, Run]
    paired: list[str]
    """Those that `pairs` was to try."""
    pairs: Run
    reductions: list[Reduction]
    together: dict[str, Run]
    sensors: dict[str, Sensors]
    stopped: str | None
    """Why it ended early."""


class Progress(TypedDict):
    stage: str
    celsius: int | None
    """Of the hottest GPU."""


class Machine(TypedDict):
    """For people to read. A value that the host does not tell is empty."""

    system: dict[str, str]
    parts: dict[str, list[dict[str, str]]]
    """Rows, by the title of their table."""
    gpus: dict[str, dict[str, str]]
    """What the snapshot lacks, by UUID."""
    gbps: dict[str, float]
    """Of each network interface that tells."""
    nvlinked: dict[str, dict[str, int]]
    """How many NVLinks lead straight from a GPU to each other, by their UUIDs."""
