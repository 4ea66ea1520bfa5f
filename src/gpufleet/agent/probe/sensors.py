"""A GPU under load: its temperature, power, clock, link and error counters, and who else is on it."""

from __future__ import annotations

import os
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Callable

from . import gpus, kernel, nvml
from .gpus import optional

if TYPE_CHECKING:
    from ..protocol import load

# Of a desktop, which runs on every GPU of some servers.
DESKTOP = ("Xorg", "Xwayland", "gnome-", "kwin")
PLOTTED = 120
# Less than a job holds.
JOB_MIB = 256


def _nvlink_errors(device: nvml.Device) -> int | None:
    kinds = range(nvml.NVLINK_ERROR_DL_REPLAY, nvml.NVLINK_ERROR_DL_CRC_DATA + 1)
    count_of = partial(nvml.long_number, "nvmlDeviceGetNvLinkErrorCounter", device)
    counts = [optional(partial(count_of, link, kind), None) for link in range(nvml.NVLINK_MAX_LINKS) for kind in kinds]
    return sum(filter(None, counts)) if set(counts) != {None} else None


def _ecc_errors(kind: int, device: nvml.Device) -> int:
    return nvml.long_number("nvmlDeviceGetTotalEccErrors", device, kind, nvml.VOLATILE_ECC)


COUNTERS: dict[str, Callable[[nvml.Device], int | None]] = {
    "uncorrected ECC errors": partial(_ecc_errors, nvml.MEMORY_ERROR_TYPE_UNCORRECTED),
    "corrected ECC errors": partial(_ecc_errors, nvml.MEMORY_ERROR_TYPE_CORRECTED),
    "remapped rows": lambda device: sum(nvml.numbers("nvmlDeviceGetRemappedRows", 4, device)[:2]),
    "PCIe replays": partial(nvml.number, "nvmlDeviceGetPcieReplayCounter"),
    "NVLink errors": _nvlink_errors,
}


def counters(device: nvml.Device) -> dict[str, int]:
    """Read those that the GPU has."""
    counts = {name: optional(partial(query, device), None) for name, query in COUNTERS.items()}
    return {name: count for name, count in counts.items() if count is not None}


def _thinned(samples: list[load.Sample]) -> list[load.Sample]:
    """Keep the hottest of each stretch, with all its slowdowns."""
    step, found = -(-len(samples) // PLOTTED) or 1, []
    for stretch in (samples[start : start + step] for start in range(0, len(samples), step)):
        kept = max(stretch, key=lambda sample: sample["celsius"] or 0).copy()
        for bits in filter(None, (sample["slowdowns"] for sample in stretch)):
            kept["slowdowns"] = bits | (kept["slowdowns"] or 0)
        found.append(kept)
    return found


class Recorder:
    def __init__(self, uuid: str, idle_mib: int) -> None:
        self.device, self.idle_mib = nvml.device_with(uuid), idle_mib
        self.in_container = kernel.in_container()
        self.samples: list[load.Sample] = []
        self.celsius: int | None = None
        self.slowdowns: Counter[tuple[str, int]] = Counter()
        self.generation = self.lanes = 0
        self.most_generation = self._number("nvmlDeviceGetMaxPcieLinkGeneration")
        self.before = counters(self.device)

    def _number(self, function: str, *arguments: int) -> int | None:
        return optional(lambda: nvml.number(function, self.device, *arguments), None)

    def stranger(self, is_ours: bool) -> str | None:
        """Name a process of somebody else. `is_ours` says that one of ours is on the GPU.

        A container cannot trace pids, and may not list those of others, but it does see their memory.
        """
        found = [one for one in gpus.processes_on(self.device) or [] if not one.get("name", "").startswith(DESKTOP)]
        untraced = [one for one in found if self.in_container or not one["lineage"]]
        others = [one for one in found if one not in untraced and os.getpid() not in one["lineage"]]
        if others:
            return f"{others[0].get('name') or 'a process'} (pid {others[0]['pid']})"
        used_mib = 0 if is_ours else optional(lambda: gpus.memory_of(self.device)[2] >> 20, 0)
        return "another process" if len(untraced) > is_ours or used_mib > self.idle_mib + JOB_MIB else None

    def sample(self, stage: str, seconds: float) -> None:
        milliwatts = self._number("nvmlDeviceGetPowerUsage")
        bits = optional(lambda: gpus.throttle_bits(self.device), None)
        self.celsius = self._number("nvmlDeviceGetTemperature", nvml.TEMPERATURE_GPU)
        self.slowdowns.update((stage, 1 << place) for place in range(16) if (bits or 0) >> place & 1)
        # An idle link slows down, so only its best counts.
        self.generation = max(self.generation, self._number("nvmlDeviceGetCurrPcieLinkGeneration") or 0)
        self.lanes = max(self.lanes, self._number("nvmlDeviceGetCurrPcieLinkWidth") or 0)
        if stage == "together":
            mhz = self._number("nvmlDeviceGetClockInfo", nvml.CLOCK_SM)
            watts = None if milliwatts is None else round(milliwatts / 1000)
            self.samples.append(
                {"seconds": round(seconds, 1), "celsius": self.celsius, "watts": watts, "mhz": mhz, "slowdowns": bits}
            )

    def summary(self) -> load.Sensors:
        repeated = [key for key, count in list(self.slowdowns.items()) if count > 1]
        return {
            "samples": _thinned(list(self.samples)),
            "slowdowns": {stage: sum(bit for when, bit in repeated if when == stage) for stage, _ in repeated},
            "generation": (self.generation, self.most_generation) if self.generation and self.most_generation else None,
            "lanes": self.lanes or None,
            "before": self.before,
            "after": counters(self.device),
        }
