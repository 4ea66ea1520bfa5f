"""Giving each service its GPUs."""

from collections.abc import Iterator

from gpufleet.errors import PlanProblem
from gpufleet.plan.fit import fit_on
from gpufleet.plan.health import bar_to_cuda, within_reach
from gpufleet.plan.loading import cannot_load
from gpufleet.plan.occupancy import Occupancy
from gpufleet.services.base import PlannedService
from gpufleet.snapshot.hardware import Gpu
from gpufleet.stacks import cuda


def _rivals(service: PlannedService, gpu: Gpu, occupancy: Occupancy) -> list[PlannedService]:
    holders = [other for other in occupancy.services if other is not service and gpu in other.gpus]
    if gpu.exclusive:
        return holders
    return [other for other in holders if not all(one.spec.gpu_request().shared for one in (service, other))]


def _is_taken(gpu: Gpu, occupancy: Occupancy) -> bool:
    """It admits one process, and another program has it."""
    return gpu.exclusive and bool(occupancy.unknown_processes(gpu))


def _has_code(service: PlannedService, gpu: Gpu) -> bool:
    return service.lock is None or cuda.runs(service.lock.architectures, gpu.capability)


def _find(wanted: int | str, occupancy: Occupancy) -> Gpu | None:
    return next((gpu for gpu in occupancy.snapshot.driver.gpus if wanted in (gpu.index, gpu.uuid)), None)


def _take_named(service: PlannedService, occupancy: Occupancy) -> Iterator[tuple[str, str]]:
    for wanted in service.spec.gpu_request().ids or []:
        gpu = _find(wanted, occupancy)
        if gpu is None:
            yield f"there is no GPU {wanted}", "Change gpus."
        elif gpu.error:
            yield f"GPU {wanted} does not answer", "Reset or replace it, or change gpus."
        elif gpu.mig and service.managed:
            fix = f"Change gpus, or turn MIG off: nvidia-smi -i {gpu.index} -mig 0"
            yield f"GPU {wanted} is in MIG mode", within_reach(occupancy.snapshot, fix, "Rent a whole GPU.")
        elif gpu in service.gpus:
            yield f"GPU {gpu.index} is named twice", "Name each GPU once, by id or by UUID."
        elif service.managed and gpu.exclusive and (_rivals(service, gpu, occupancy) or _is_taken(gpu, occupancy)):
            fix = f"Give it a GPU of its own, or let that one admit more: nvidia-smi -c DEFAULT -i {gpu.index}"
            yield (
                f"GPU {wanted} admits one process, and another has it",
                within_reach(occupancy.snapshot, fix, "Change gpus."),
            )
        elif service.managed and (others := _rivals(service, gpu, occupancy)):
            yield (
                f"GPU {wanted} is also given to {others[0].name}",
                'Give each its own GPU, or set "share_gpus": True on both.',
            )
        else:
            service.gpus.append(gpu)


def _keep(service: PlannedService, occupancy: Occupancy) -> Iterator[tuple[str, str]]:
    before = occupancy.snapshot.remembered(service.name)
    gpus = list(filter(None, (_find(uuid, occupancy) for uuid in (before.gpus if before else []))))
    if before and len(gpus) < len(before.gpus) and any(gpu.unmeasured for gpu in occupancy.snapshot.driver.gpus):
        yield "one of its GPUs could not be read", "See whether nvidia-smi answers."
    kept = [gpu for gpu in gpus if gpu.usable and not _rivals(service, gpu, occupancy)]
    service.gpus = kept[: service.spec.gpu_request().count]


def _pick(service: PlannedService, occupancy: Occupancy) -> Iterator[tuple[str, str]]:
    request = service.spec.gpu_request()
    free = [
        gpu
        for gpu in occupancy.snapshot.driver.gpus
        if occupancy.is_healthy(gpu)
        and gpu not in service.gpus
        and not _rivals(service, gpu, occupancy)
        and (occupancy.is_free(gpu) or (request.shared and not _is_taken(gpu, occupancy)))
        and _has_code(service, gpu)
    ]
    displays = occupancy.snapshot.driver.display_gpus

    def load(gpu: Gpu) -> tuple[int, ...]:
        sharers = sum(gpu in other.gpus for other in occupancy.services)
        return bool(gpu.unread), not occupancy.is_free(gpu), sharers, occupancy.others_mib(gpu) // 1024, gpu.index

    def drawbacks(gpus: list[Gpu]) -> tuple[bool, ...]:
        gpu_incompatibility = any(map(service.spec.gpu_incompatibility, gpus)) or cannot_load(service, gpus)
        moves = gpus[: len(service.gpus)] != service.gpus
        return gpu_incompatibility, fit_on(gpus, service, occupancy).fails, moves, gpus[0] in displays

    free.sort(key=load)
    # What it has comes first. It moves only if it has to grow, and there are no more GPUs of that kind.
    pool = service.gpus + free
    kinds = dict.fromkeys((gpu.name, gpu.total_mib) for gpu in pool)
    groups = [[gpu for gpu in pool if (gpu.name, gpu.total_mib) == kind][: request.count] for kind in kinds]
    if chosen := min((gpus for gpus in groups if len(gpus) == request.count), key=drawbacks, default=None):
        service.gpus = chosen
    else:
        wanted = (
            "is no free, healthy GPU"
            if request.count == 1
            else f"are not {request.count} free, healthy GPUs of one kind"
        )
        yield f"there {wanted}", _way_to_more(occupancy)


def _way_to_more(occupancy: Occupancy) -> str:
    snapshot = occupancy.snapshot
    if all(gpu.mig for gpu in snapshot.driver.gpus):
        return within_reach(snapshot, "Turn MIG off: nvidia-smi -mig 0", "Rent a whole GPU.")
    if not any(map(occupancy.is_healthy, snapshot.driver.gpus)):
        return "Fix them: `invoke validate` says how."
    return 'Free some, lower gpu_count, or set "share_gpus": True.'


def _barred(service: PlannedService, occupancy: Occupancy) -> Iterator[tuple[str, str]]:
    for gpu in service.gpus if service.managed else ():
        if bar := bar_to_cuda(gpu, occupancy.snapshot):
            yield f"CUDA cannot start on GPU {gpu.index}: {bar.message}", bar.fix


def _renumbered(service: PlannedService, occupancy: Occupancy) -> Iterator[tuple[str, str]]:
    """When a GPU goes or comes, the ids of those after it change, and the inventory's then mean other GPUs."""
    before, ids = occupancy.snapshot.remembered(service.name), service.spec.gpu_request().ids
    if not before or not ids or not set(ids) <= {*before.gpu_indexes, *before.gpus}:
        return
    for wanted, uuid in zip(before.gpu_indexes, before.gpus, strict=False):
        if wanted in ids and (gpu := _find(uuid, occupancy)) and gpu.index != wanted:
            fix = "Bring back any GPU that is gone. Or name its GPUs by their new ids, or by UUID."
            yield f"the GPU {wanted} that it was deployed on is now GPU {gpu.index} ({uuid})", fix


def place(occupancy: Occupancy) -> list[PlanProblem]:
    """Named GPUs first, then the GPUs that services have already, then new choices. So nothing moves needlessly."""
    services = occupancy.services
    faults = [(service, *fault) for service in services for fault in _renumbered(service, occupancy)]
    faults += [(service, *fault) for service in services for fault in _take_named(service, occupancy)]
    choosing = [
        one for one in services if one.managed and one.spec.gpu_request().count and not one.spec.gpu_request().ids
    ]
    faults += [(service, *fault) for service in choosing for fault in _keep(service, occupancy)]
    # The largest requests are the hardest to meet.
    for service in sorted(choosing, key=lambda one: (one.spec.gpu_request().shared, -one.spec.gpu_request().count)):
        if len(service.gpus) < service.spec.gpu_request().count:
            faults += [(service, *fault) for fault in _pick(service, occupancy)]
    faults += [(service, *fault) for service in services for fault in _barred(service, occupancy)]
    firsts = {service: (message, fix) for service, message, fix in reversed(faults)}
    unmeasured = any(gpu.unmeasured for gpu in occupancy.snapshot.driver.gpus)
    return [
        PlanProblem(
            "gpu.ids",
            f"{service.name}: {firsts[service][0]}{occupancy.table()}",
            firsts[service][1],
            None,
            ("gpu.count", "gpu.health", "driver.fabric-manager"),
            unmeasured,
        )
        for service in services
        if service in firsts
    ]
