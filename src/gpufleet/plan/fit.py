"""Whether a service's models fit the memory that others leave on its GPUs."""

from dataclasses import dataclass

from gpufleet.agent.core.disk import digest_of
from gpufleet.errors import PlanProblem
from gpufleet.plan.occupancy import Occupancy
from gpufleet.services.base import PlannedService
from gpufleet.services.memory import Need, gib
from gpufleet.snapshot.hardware import Gpu, numbered
from gpufleet.snapshot.releases import MemoryLimit


@dataclass(frozen=True)
class Fit:
    service: PlannedService
    gpus: list[Gpu]
    need: Need
    room: list[int]
    """MiB on each GPU."""

    @property
    def spare(self) -> int:
        return min(room - needed for room, needed in zip(self.room, self.need.mib, strict=True))

    @property
    def fails(self) -> bool:
        """What is known of the need is too much already."""
        return self.need.has_weights and self.spare < 0

    def __str__(self) -> str:
        needed, room = max(zip(self.need.mib, self.room, strict=True), key=lambda pair: pair[0] - pair[1])
        amount = f"{'at least' if self.need.unknown else 'about'} {gib(needed)}"
        where = f"each of {numbered(self.gpus)}" if self.gpus[1:] else numbered(self.gpus)
        return f"{self.service.name} needs {amount} on {where} ({self.need.parts}), and has room for {gib(room)}"

    def problem(self, occupancy: Occupancy) -> PlanProblem:
        fix = f'{self.need.advice} If you know that it fits, add "gpu.memory" to ignore_checks.'
        return PlanProblem("gpu.memory", f"{self}{occupancy.table()}", fix)


def _taken_by(other: PlannedService, gpu: Gpu, occupancy: Occupancy) -> int:
    held = sum(process.mib or 0 for where, process in occupancy.processes_of(other) if where == gpu)
    need = other.spec.memory_need(other, other.gpus)
    return need.mib[other.gpus.index(gpu)] if need.has_weights and not need.unknown else held


def fit_on(gpus: list[Gpu], service: PlannedService, occupancy: Occupancy) -> Fit:
    def room(gpu: Gpu) -> int:
        sharers = [other for other in occupancy.services if other is not service and gpu in other.gpus]
        taken = occupancy.others_mib(gpu) + sum(_taken_by(other, gpu, occupancy) for other in sharers)
        return max(0, gpu.capacity_mib - taken)

    return Fit(service, gpus, service.spec.memory_need(service, gpus), list(map(room, gpus)))


def _basis(fit: Fit) -> str:
    return digest_of([[gpu.uuid for gpu in fit.gpus], fit.service.spec.memory_settings(fit.service)])


def is_loaded(fit: Fit, occupancy: Occupancy) -> bool:
    """It runs with this model on these GPUs, which says more than any estimate."""
    service, snapshot = fit.service, occupancy.snapshot
    before = snapshot.remembered(service.name)
    if not service.managed or not service.listener or before is None:
        return bool(service.listener) and not service.managed
    if before.memory_limit is None:  # older releases do not say what they loaded
        absent = any(state.replace for ref in service.sizes if (state := snapshot.models.get(ref.label)))
        return before.gpus == [gpu.uuid for gpu in fit.gpus] and not absent
    return before.memory_limit.basis == _basis(fit)


def memory_limit(fit: Fit, occupancy: Occupancy) -> MemoryLimit:
    """The MiB that it may take of each GPU, as its kind counts them.

    A service keeps its limit while that works, or any change in what others use would restart it.
    """
    before = occupancy.snapshot.remembered(fit.service.name)
    seen = occupancy.snapshot.services.get(fit.service.name)
    kept = before.memory_limit if before else None
    if is_loaded(fit, occupancy):
        return kept or MemoryLimit(basis=_basis(fit), mib=None)
    if kept and kept.basis == _basis(fit) and seen and seen.state == "running" and not seen.exits:
        return kept
    return MemoryLimit(basis=_basis(fit), mib=fit.service.spec.memory_bound(fit.service, fit.need, fit.room))
