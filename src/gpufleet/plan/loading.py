"""Whether services' stacks can load their models."""

import re
from collections.abc import Collection, Iterator

from gpufleet.errors import PlanProblem
from gpufleet.plan.fit import fit_on, is_loaded
from gpufleet.plan.installed import current_stacks, released_stack
from gpufleet.plan.model import HostPlan
from gpufleet.plan.occupancy import Occupancy
from gpufleet.services.base import PlannedService, archives_of
from gpufleet.snapshot.hardware import Gpu
from gpufleet.stacks.lock import Lockfile

CHECK = "model.loadable"


def cannot_load(service: PlannedService, gpus: list[Gpu]) -> bool:
    return bool(service.lock and any(one.refuses for one in service.spec.obstacles(service, gpus, service.lock)))


def has_loaded(service: PlannedService, plan: HostPlan, occupancy: Occupancy) -> bool:
    """It runs with these packages and this model, which says more than any table."""
    snapshot = occupancy.snapshot
    seen = snapshot.services.get(service.name)
    running = current_stacks(snapshot).get(released_stack(snapshot, service.name) or "")
    if not (service.listener and seen and running and service.lock and running.lock_digest == service.lock.digest):
        return False
    if service.gpus and not is_loaded(fit_on(service.gpus, service, occupancy), occupancy):
        return False
    # A release records the model only of a service with GPUs, and older ones not even that.
    written = "\n".join(filter(None, [seen.definition, *seen.files.values()]))
    if archives := archives_of(service.spec, service.workspace):
        return all(archive.file in written for archive in archives)
    paths = (str(service.layout.model(ref.id, ref.revision)) for ref in service.sizes)
    return all(re.search(rf"(?<![^\s\"']){re.escape(path)}(/.*\.gguf)?(?![^\s\"'])", written) for path in paths)


def _other_stacks(service: PlannedService, locks: Collection[Lockfile]) -> str:
    able = [
        f'"{lock.name}" (driver {lock.least_driver})'
        for lock in locks
        if service.spec.kind in lock.runnable_kinds
        and lock.transformers
        and not any(service.spec.obstacles(service, service.gpus, lock))
    ]
    return f'Set "stack" to one that can: {", ".join(able)}. Or: ' if able else ""


def judge_loading(plan: HostPlan, occupancy: Occupancy, locks: Collection[Lockfile]) -> Iterator[PlanProblem]:
    """Give the plan its notes, and yield the first refusal of each service."""
    for service in plan.services:
        found = list(service.spec.obstacles(service, service.gpus, service.lock)) if service.lock else []
        if found and has_loaded(service, plan, occupancy):
            found = [one for one in found if one.even_if_loaded]
        refusal = next((one for one in found if one.refuses), None)
        if refusal is None:
            plan.notes += [
                PlanProblem(CHECK, f"{service.name}: {one.message}", _other_stacks(service, locks) + one.fix)
                for one in found
            ]
            continue
        message = f"{service.name} cannot load {refusal.model or next(iter(service.sizes)).model}: {refusal.message}"
        fix = _other_stacks(service, locks) + refusal.fix
        if CHECK in plan.host.settings.ignore_checks:
            plan.notes.append(PlanProblem(CHECK, f"{message}. It is tried, since ignore_checks has {CHECK}", fix))
        else:
            yield PlanProblem(
                CHECK, message, f'{fix} To try all the same, add "{CHECK}" to ignore_checks.', placement_error=True
            )
