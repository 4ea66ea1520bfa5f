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
from gpufleet.services.torchserve_models import Model
from gpufleet.settings import ModelRef
from gpufleet.snapshot.hardware import Gpu, numbered
from gpufleet.snapshot.models import ModelSize

PARALLEL_TYPES = ("pp", "tp", "pptp", "custom")


def _count(value: object) -> int:
    return value if isinstance(value, int) and value > 0 else 0


@dataclass(frozen=True)
class ModelPlacement:
    """Where one model's workers run."""

    model: Model
    own: dict[str, Any]
    """The model's own model-config.yaml."""
    offered: list[Gpu]

    @classmethod
    def of(cls, model: Model, gpus: list[Gpu], workspace: Path) -> "ModelPlacement":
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
        return cls(model, own, gpus)

    @property
    def _torchrun(self) -> dict[str, Any]:
        given = self.own.get("torchrun")
        return given if isinstance(given, dict) else {}

    @property
    def span(self) -> int:
        """The GPUs of one worker of a parallel model; 0 for an ordinary model."""
        if str(self.own.get("parallelType")).lower() not in PARALLEL_TYPES:
            return 0
        given = _count(self._torchrun.get("nproc-per-node")) or _count(self.own.get("parallelLevel"))
        if self.model.archive:  # as TorchServe reads it
            return given or int(isinstance(self.own.get("torchrun"), dict))
        return given or len(self.offered) or 1

    @property
    def gpus(self) -> list[Gpu]:
        """TorchServe deals them out in strides of `span`, and would run past the end of an uneven list."""
        return self.offered[: len(self.offered) - len(self.offered) % (self.span or 1)]

    @property
    def workers(self) -> int:
        least = _count(self.own.get("minWorkers"))
        own = least if least <= _count(self.own.get("maxWorkers")) else 0
        return own or self.model.workers or len(self.gpus) // (self.span or 1) or 1

    def processes(self) -> Counter[str]:
        """Count its processes on each GPU, by the GPU's UUID."""
        count = self.workers * (self.span or 1) if self.gpus else 0
        return Counter(self.gpus[number % len(self.gpus)].uuid for number in range(count))

    def settings(self, ids: list[int]) -> dict[str, Any]:
        most = max(self.workers, _count(self.own.get("maxWorkers")))
        found = {key: value for key, value in self.own.items() if key != "deviceIds"}
        found |= {"minWorkers": self.workers, "maxWorkers": most} | ({"deviceIds": ids} if ids else {})
        if self.span:
            # By default all workers of the host would meet at one port, which the first to leave takes with it.
            torchrun = {"rdzv-endpoint": "localhost:0"} | self._torchrun | {"nproc-per-node": self.span}
            found |= {"parallelLevel": self.span, "torchrun": torchrun}
        return found


class GpuAssignment:
    def __init__(self, models: Mapping[str, Model], gpus: list[Gpu], workspace: Path) -> None:
        self.gpus = gpus
        self.seats = {name: ModelPlacement.of(model, gpus, workspace) for name, model in models.items()}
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
        """The YAML that replaces each archive's own. Empty where the archives are right as they are."""
        if not self.pinned:
            return {}
        return {
            name: seat.settings([gpu.index if self.physical else self.gpus.index(gpu) for gpu in seat.gpus])
            for name, seat in self.seats.items()
        }

    def problems(self, service: str) -> Iterator[PlanProblem]:
        known = {key for gpu in self.gpus for key in (gpu.index, gpu.uuid)}
        for name, seat in self.seats.items() if self.gpus else ():
            if outside := [str(wanted) for wanted in seat.model.gpus or [] if wanted not in known]:
                message = f"{service}: {name} asks for GPU {','.join(outside)}, but {service} has {numbered(self.gpus)}"
                yield PlanProblem("gpu.ids", message, "Give the model some of the service's own gpus.")
            elif seat.offered and not seat.gpus:
                message = f"{service}: a worker of {name} spans {seat.span} GPUs, but it has {numbered(seat.offered)}"
                yield PlanProblem(
                    "gpu.ids", message, "Give it more GPUs, or lower its parallelLevel or nproc-per-node."
                )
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
                for uuid, count in seat.processes().items():
                    totals[uuid] += count * (weights + HEADROOM_MIB)
        advice = "Give it more or emptier GPUs, or fewer workers."
        return Need(list(totals.values()), bool(parts), 0, "; ".join(parts), advice, unknown)
