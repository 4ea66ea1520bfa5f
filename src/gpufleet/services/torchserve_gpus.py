"""TorchServe's GPU settings, as one consistent set.

An ordinary worker's id counts within CUDA_VISIBLE_DEVICES. For a parallel worker TorchServe overwrites that variable
with the model's deviceIds, or with 0, 1, ..., which CUDA then takes as physical ids. So an instance with a parallel
model hides no GPU, and gives every model physical deviceIds.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpufleet.errors import PlanProblem
from gpufleet.services.base import gpu_variables
from gpufleet.services.memory import HEADROOM_MIB, Need, gib, mib
from gpufleet.services.torchserve_config import PARALLEL_TYPES, WorkerRange, count
from gpufleet.services.torchserve_models import Model
from gpufleet.settings import ModelRef
from gpufleet.snapshot.hardware import Gpu, numbered
from gpufleet.snapshot.models import ModelSize


def _torchrun(settings: Mapping[str, Any]) -> dict[str, Any]:
    given = settings.get("torchrun")
    return given if isinstance(given, dict) else {}


def _level(settings: Mapping[str, Any]) -> int:
    return count(_torchrun(settings).get("nproc-per-node")) or count(settings.get("parallelLevel"))


@dataclass(frozen=True)
class ModelPlacement:
    """Where one model's workers run."""

    model: Model
    own: dict[str, Any]
    """The model's model-config.yaml, with the inventory's `config`."""
    offered: list[Gpu]
    default_workers: int | None

    @classmethod
    def of(cls, model: Model, gpus: list[Gpu], workspace: Path, default_workers: int | None) -> "ModelPlacement":
        own = model.settings(workspace)
        positions = own.get("deviceIds")
        if str(own.get("deviceType")).lower() == "cpu":
            gpus = []
        elif model.gpus:
            gpus = [gpu for gpu in gpus if {gpu.index, gpu.uuid} & set(model.gpus)]
        elif (
            positions
            and isinstance(positions, list)
            and all(type(one) is int and 0 <= one < len(gpus) for one in positions)
        ):
            gpus = [gpus[position] for position in positions]
        return cls(model, own, gpus, default_workers)

    @property
    def span(self) -> int:
        """The GPUs of one worker of a parallel model; 0 for an ordinary model."""
        if str(self.own.get("parallelType")).lower() not in PARALLEL_TYPES:
            return 0
        given = _level(self.model.config) or _level(self.own)
        if self.model.archive and "parallelType" not in self.model.config:  # as TorchServe reads it
            return given or int(isinstance(self.own.get("torchrun"), dict))
        return given or len(self.offered) or 1

    @property
    def gpus(self) -> list[Gpu]:
        """TorchServe deals them out in strides of `span`, and would run past the end of an uneven list."""
        return self.offered[: len(self.offered) - len(self.offered) % (self.span or 1)]

    @property
    def capacity(self) -> int | None:
        """TorchServe gives a GPU to only one worker of a parallel model, whatever it is asked for."""
        return len(self.gpus) // self.span if self.span and self.gpus else None

    @property
    def worker_range(self) -> WorkerRange:
        """The inventory's word wins, then the archive's, which TorchServe takes only as a pair."""
        if self.model.workers:
            return self.model.workers
        least, most = count(self.own.get("minWorkers")), count(self.own.get("maxWorkers"))
        if not least or not (least <= most or {"minWorkers", "maxWorkers"} & self.model.config.keys()):
            least = self.default_workers or len(self.gpus) // (self.span or 1) or 1
        least = min(least, self.model.worker_bounds.most)
        return WorkerRange(least, max(least, most))

    @property
    def workers(self) -> int:
        """Those that it starts with."""
        return min(self.worker_range.least, self.capacity or self.worker_range.least)

    def processes(self) -> Counter[str]:
        """Count its processes on each GPU, by the GPU's UUID."""
        count = self.workers * (self.span or 1) if self.gpus else 0
        return Counter(self.gpus[number % len(self.gpus)].uuid for number in range(count))

    def settings(self, ids: list[int]) -> dict[str, Any]:
        most = self.worker_range.most
        found = {key: value for key, value in self.own.items() if key != "deviceIds"}
        found |= {"minWorkers": self.workers, "maxWorkers": most} | ({"deviceIds": ids} if ids else {})
        if self.span:
            # By default all workers of the host would meet at one port, which the first to leave takes with it.
            torchrun = {"rdzv-endpoint": "localhost:0"} | _torchrun(self.own) | {"nproc-per-node": self.span}
            found |= {"parallelLevel": self.span, "torchrun": torchrun}
        return found


class GpuAssignment:
    def __init__(
        self, models: Mapping[str, Model], gpus: list[Gpu], workspace: Path, default_workers: int | None = None
    ) -> None:
        self.gpus = gpus
        self.seats = {
            name: ModelPlacement.of(model, gpus, workspace, default_workers) for name, model in models.items()
        }
        self.physical = any(seat.span for seat in self.seats.values())
        self.pinned = self.physical or any(seat.offered not in (gpus, []) for seat in self.seats.values())
        # Left alone, TorchServe deals the workers of all models round the GPUs, from the second. With deviceIds it
        # starts each model anew, so the lists are turned to the same effect.
        dealt = 0 if self.pinned else 1
        for name, seat in self.seats.items():
            if gpus and seat.offered == gpus and not seat.span:
                self.seats[name] = replace(seat, offered=gpus[dealt % len(gpus) :] + gpus[: dealt % len(gpus)])
                dealt += seat.workers

    @property
    def env(self) -> dict[str, str]:
        # TorchServe takes an empty CUDA_VISIBLE_DEVICES for every GPU.
        found = gpu_variables(self.gpus, by_index=True) if self.gpus else {}
        return {name: value for name, value in found.items() if not (self.physical and name == "CUDA_VISIBLE_DEVICES")}

    @property
    def number_of_gpu(self) -> int:
        """A count, not a list of ids, and every deviceId must be below it. Only 0 keeps TorchServe off the GPUs."""
        return max(gpu.index for gpu in self.gpus) + 1 if self.physical and self.gpus else len(self.gpus)

    def model_settings(self) -> dict[str, dict[str, Any]]:
        """The YAML that replaces each archive's own. Empty where no model has any, or needs one."""
        if not self.pinned and not any(seat.own for seat in self.seats.values()):
            return {}
        return {name: seat.settings(self._device_ids(seat)) for name, seat in self.seats.items()}

    def _device_ids(self, seat: ModelPlacement) -> list[int]:
        return [gpu.index if self.physical else self.gpus.index(gpu) for gpu in seat.gpus if self.pinned]

    def problems(self, service: str) -> Iterator[PlanProblem]:
        known = {key for gpu in self.gpus for key in (gpu.index, gpu.uuid)}
        for name, seat in self.seats.items() if self.gpus else ():
            if outside := [str(wanted) for wanted in seat.model.gpus or [] if wanted not in known]:
                message = f"{service}: {name} asks for GPU {','.join(outside)}, but {service} has {numbered(self.gpus)}"
                yield PlanProblem("gpu.ids", message, "Give the model some of the service's own gpus.")
            elif seat.offered and not seat.gpus:
                message = f"{service}: a worker of {name} spans {seat.span} GPUs, but it has {numbered(seat.offered)}"
                key = "torchrun.nproc-per-node" if "nproc-per-node" in _torchrun(seat.model.config) else "parallelLevel"
                yield PlanProblem("gpu.ids", message, f"Give it more GPUs, or a lower `config.{key}`.")
            elif seat.capacity and (least := seat.model.worker_bounds.least) > seat.capacity:
                message = f"{service}: {name} asks for {least} workers of {seat.span} GPUs each"
                fix = "Give it more GPUs, or fewer `workers`."
                yield PlanProblem("gpu.ids", f"{message}, but it has {numbered(seat.offered)}", fix)
        counts = sum((seat.processes() for seat in self.seats.values()), Counter[str]())
        for gpu in [gpu for gpu in self.gpus if gpu.exclusive and counts[gpu.uuid] > 1][:1]:
            message = f"{service} puts {counts[gpu.uuid]} workers on GPU {gpu.index}, which admits one process"
            yield PlanProblem("gpu.ids", message, f"Give each its own GPU, or: nvidia-smi -c DEFAULT -i {gpu.index}")

    def need(self, sizes: Mapping[ModelRef, ModelSize]) -> Need:
        """The handler chooses the dtype, so weights count as they are stored."""
        totals, parts, unknown = dict.fromkeys((gpu.uuid for gpu in self.gpus), 0), [], None
        for name, seat in self.seats.items():
            size = (
                sizes[seat.model.ref] if seat.model.ref else ModelSize(error="an archive does not tell what it loads")
            )
            if size.error and seat.gpus:
                unknown = unknown or f"{name}: {size.error}"
            elif seat.gpus:
                weights = math.ceil(mib(size.stored) / (seat.span or 1))
                parts.append(f"weights {gib(weights)} and headroom {gib(HEADROOM_MIB)} for each process of {name}")
                for uuid, processes in seat.processes().items():
                    totals[uuid] += processes * (weights + HEADROOM_MIB)
        advice = "Give it more or emptier GPUs, or fewer workers."
        return Need(list(totals.values()), bool(parts), 0, "; ".join(parts), advice, unknown)
