"""What a burn-in has found, and what each rate was held against."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from gpufleet.agent.protocol.load import BurnIn, Machine
from gpufleet.snapshot.hardware import Gpu, Xid
from gpufleet.snapshot.reading import Stored
from gpufleet.snapshot.records import Rate
from gpufleet.validation.findings import Finding, Measurement, unknown, untested
from gpufleet.validation.topology import Cause

Verdict = Literal["fail", "warn", "pass"]
VERDICTS: tuple[Verdict, ...] = ("fail", "warn", "pass")
SPEED, BANDWIDTH, MEMTEST, BURN, NETWORK = "gpu.speed", "gpu.bandwidth", "gpu.memtest", "gpu.burn", "network.bandwidth"
# The test of scripts/load.py that each check of GPUs judges.
TESTS = {SPEED: "speed", BANDWIDTH: "bandwidth", MEMTEST: "memtest", BURN: "burn"}
TCP = ("Socket", "gloo")


class Omission(Stored):
    """Why something was not loaded."""

    reason: str
    fix: str = ""
    is_expected: bool = False
    """Nothing is wrong, as with a GPU that serves."""

    def finding(self, subject: str = "") -> Finding:
        return (untested if self.is_expected else unknown)(f"{subject}{self.reason}", self.fix)


class Pair(Stored):
    """A timed all-reduce of two hosts."""

    hosts: tuple[str, str]
    round: int
    rate: float = 0
    fault: str | None = None
    is_corrupt: bool = False
    transports: dict[str, str] = {}
    gpudirect: dict[str, bool] = {}


class HostLoad(Stored):
    """An unfinished onboarding keeps it on the host."""

    minutes: float
    began: datetime | None = None
    machine: Machine | None = None
    xids: list[Xid] = []
    """Those from before it."""
    gpus: BurnIn | None = None
    no_gpus: Omission | None = None
    left_out: dict[str, Omission] = {}
    """By UUID."""
    pairs: list[Pair] = []
    """Of all hosts that it was tried with."""
    no_pairs: Omission | None = None

    @property
    def is_simulated(self) -> bool:
        """torch ran on something else than the GPUs that it was given, as in gpufleet's own tests."""
        runs = [*self.gpus["alone"].values(), *self.gpus["together"].values()] if self.gpus else []
        return any(run.get("device", "cuda") != "cuda" for run in runs)


@dataclass(frozen=True)
class Reference:
    kind: Literal["host", "fleet", "last", "floor"]
    value: float
    text: str
    warn_below: float
    fail_below: float
    source: str | None = None
    """Of a floor."""


@dataclass(frozen=True)
class Comparison:
    check: str
    rate: Rate
    gpus: tuple[Gpu, ...]
    references: tuple[Reference, ...]
    causes: tuple[Cause, ...] = ()

    @property
    def unit(self) -> str:
        return "TFLOPS" if self.rate.name.startswith("matmul") else "GB/s"

    @property
    def indexes(self) -> str:
        return (">" if self.rate.name == "peer_copy" else ",").join(str(gpu.index) for gpu in self.gpus)

    @property
    def measurement(self) -> Measurement:
        return Measurement(self.rate.name, self.rate.value, self.unit, {"gpu": self.indexes} if self.gpus else {})

    def _verdict_by(self, reference: Reference) -> Verdict:
        value = self.rate.value
        return "fail" if value <= reference.fail_below else "warn" if value <= reference.warn_below else "pass"

    @property
    def worst(self) -> Reference | None:
        """The one that it falls short of, if any."""
        missed = [one for one in self.references if self._verdict_by(one) != "pass"]
        return min(missed, key=lambda one: VERDICTS.index(self._verdict_by(one)), default=None)

    @property
    def verdict(self) -> Verdict:
        return self._verdict_by(self.worst) if self.worst else "pass"

    @property
    def shortfall(self) -> str:
        assert self.worst
        share, value = 1 - self.rate.value / self.worst.value, figure(self.rate.value)
        return (
            f"{self.rate.name} is {value} {self.unit}, {share:.0%} below {self.worst.text}, {figure(self.worst.value)}"
        )


@dataclass(frozen=True)
class Load:
    minutes: float
    hosts: dict[str, HostLoad] = field(default_factory=dict)
    comparisons: dict[str, list[Comparison]] = field(default_factory=dict)


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
