"""Error counters from one validation to the next. The workspace keeps them, since a validation writes on no host."""

import json
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from gpufleet.agent.core.common import HostError
from gpufleet.agent.core.disk import FORMAT, Damaged, read_record, write_text
from gpufleet.snapshot.host import Snapshot

FILE = ".gpufleet-counters.json"
# A rise stays in view for this long, as gpud has it, so that a validation from cron does not hide it from a person.
SHOWN_SECONDS = 600
SAMPLE_SECONDS = 120
FORGOTTEN_SECONDS = 30 * 86400

# By device, then by name.
Counts = dict[str, dict[str, int]]


class Sample(NamedTuple):
    time: float
    boot: str
    counts: Counts


@dataclass(frozen=True)
class Rises:
    seconds: float = 0
    """Since the earlier sample. 0 if there is none."""
    by_device: Counts = field(default_factory=dict)
    """Every device that was counted then, with those of its counters that have risen."""

    @property
    def span(self) -> str:
        minutes = round(self.seconds / 60)
        return f"within {minutes // 60} h" if minutes >= 120 else f"within {max(1, minutes)} min"


def _of_ports(snapshot: Snapshot) -> Counts:
    return {port.name: port.errors for port in snapshot.rdma if port.is_up and not port.role}


def _of_bus(snapshot: Snapshot) -> Counts:
    replays = {gpu.uuid: {"replays": gpu.pcie_replays} for gpu in snapshot.driver.gpus if gpu.pcie_replays is not None}
    return replays | {address: device.errors for address, device in snapshot.pci.items() if device.errors}


# By check: the part of a snapshot, and its counters.
COUNTED: dict[str, tuple[str, Callable[[Snapshot], Counts]]] = {
    "network.rdma": ("rdma", _of_ports),
    "host.pcie": ("pci", _of_bus),
}


def _read(path: Path) -> dict[str, list[Sample]]:
    """A damaged file is begun anew. That of a later release is an error."""
    try:
        record = read_record(path)
        return TypeAdapter(dict[str, list[Sample]]).validate_python(record["samples"]) if record else {}
    except (Damaged, KeyError, ValidationError, OSError):
        return {}


def _rises(samples: list[Sample], now: Sample) -> Rises:
    """Against the first sample that has each device. A counter that has fallen was reset, and tells nothing."""
    earlier = {device: counts for sample in reversed(samples) for device, counts in sample.counts.items()}
    by_device = {
        device: {
            name: count - before.get(name, 0)
            for name, count in now.counts.get(device, {}).items()
            if count > before.get(name, 0)
        }
        for device, before in earlier.items()
    }
    return Rises(max(1, now.time - samples[0].time), by_device)


def _still_needed(samples: list[Sample], now: Sample) -> list[Sample]:
    """The last that is older than SHOWN_SECONDS, and those after it."""
    of_boot = [one for one in samples if one.boot == now.boot and one.time <= now.time]
    return of_boot[max(0, sum(one.time <= now.time - SHOWN_SECONDS for one in of_boot) - 1) :]


def note_counters(
    workspace: Path, snapshots: Mapping[str, Snapshot], selected: Collection[str]
) -> dict[tuple[str, str], Rises]:
    """Keep the counters of the selected checks, and return their rises by host and check."""
    path, now, rises, changed = workspace / FILE, time.time(), {}, False
    try:
        kept = _read(path)
    except HostError:
        return {}
    for check, (part, counted) in COUNTED.items():
        for name, snapshot in snapshots.items() if check in selected else ():
            if part in snapshot.errors:
                continue
            counts = {device: {k: n for k, n in own.items() if n} for device, own in counted(snapshot).items()}
            sample, key = Sample(now, snapshot.boot, counts), f"{check} {name}"
            samples = _still_needed(kept.get(key, []), sample)
            if samples:
                rises[name, check] = _rises(samples, sample)
            is_new = (
                not samples or now - samples[-1].time >= SAMPLE_SECONDS or counts.keys() - samples[-1].counts.keys()
            )
            if is_new and (counts or samples):
                kept[key], changed = [*samples, sample], True
    if changed:
        fresh = {
            key: samples for key, samples in kept.items() if samples and now - samples[-1].time < FORGOTTEN_SECONDS
        }
        with suppress(OSError, HostError):  # in a workspace that cannot be written, each sample is the first
            write_text(path, json.dumps({"format": FORMAT, "samples": fresh}))
    return rises
