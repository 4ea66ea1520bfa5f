"""Giving a host's services their stacks, GPUs and memory."""

from collections.abc import Iterator
from dataclasses import replace

from gpufleet.agent.core.common import human_size
from gpufleet.errors import PlanProblem
from gpufleet.fleet.fleet import Fleet
from gpufleet.plan.fit import fit_on, is_loaded, memory_limit
from gpufleet.plan.host_stacks import HostStacks
from gpufleet.plan.loading import judge_loading
from gpufleet.plan.model import HostPlan
from gpufleet.plan.occupancy import Occupancy
from gpufleet.plan.placement import place
from gpufleet.plan.release import choose_manager
from gpufleet.plan.tools import plan_tools
from gpufleet.snapshot.hardware import numbered
from gpufleet.snapshot.host import Snapshot


def _size_up(plan: HostPlan, occupancy: Occupancy) -> Iterator[PlanProblem]:
    """Give the services their memory limits, and the plan its notes. Yield what cannot be loaded."""
    for service in (service for service in plan.services if service.gpus):
        fit = fit_on(service.gpus, service, occupancy)
        service.memory_limit = memory_limit(fit, occupancy)
        if is_loaded(fit, occupancy):
            continue
        if fit.fails and "gpu.memory" not in plan.host.settings.ignore_checks:
            yield fit.problem(occupancy)
        elif fit.need.unknown:
            plan.notes.append(
                PlanProblem("gpu.memory", f"whether {service.name} fits is unknown: {fit.need.unknown}", "")
            )
        else:
            plan.notes.append(PlanProblem("gpu.memory", str(fit), ""))
        busy = [gpu for gpu in service.gpus if not (occupancy.is_healthy(gpu) and occupancy.is_free(gpu))]
        if busy and not fit.fails and not service.spec.gpu_request().shared:
            message = f"{service.name} gets {numbered(busy)}, which others use or which has errors{occupancy.table()}"
            plan.notes.append(PlanProblem("gpu.ids", message, "Free it, or change gpus."))


def _ram_problems(plan: HostPlan, snapshot: Snapshot) -> Iterator[PlanProblem]:
    """Against all its memory: what is free would count the services that are about to be replaced."""
    needs = {service.name: need for service in plan.services if (need := service.spec.ram_need(service))}
    total = snapshot.resources.memory.total if snapshot.resources else None
    if total and sum(needs.values()) > total and "host.memory" not in plan.host.settings.ignore_checks:
        each = " and ".join(f"{name} needs {human_size(need)}" for name, need in needs.items())
        each = f"its {len(needs)} services need {human_size(sum(needs.values()))}" if len(needs) > 3 else each
        fix = 'Take a smaller model or fewer cache_tokens. To try all the same, add "host.memory" to ignore_checks.'
        yield PlanProblem("host.memory", f"{each} of RAM, and the host has {human_size(total)}", fix)


def _stacks_to_try_with(fleet: Fleet, plan: HostPlan, snapshot: Snapshot) -> None:
    """An onboarding's deep checks need the stack of a replica, also on a host that gets none yet."""
    if not plan.stacks and snapshot.acceptance and snapshot.acceptance.state != "accepted":
        offered = HostStacks(fleet.locks, replace(plan.host, services=dict(plan.host.offered)), snapshot)
        plan.stacks, plan.problems = offered.by_id, offered.problems


def equip(fleet: Fleet, plan: HostPlan, snapshot: Snapshot) -> None:
    """What cannot be done ends up in the plan's problems."""
    chosen = HostStacks(fleet.locks, plan.host, snapshot)
    plan.stack, plan.stacks, plan.problems = chosen.own, chosen.by_id, chosen.problems
    _stacks_to_try_with(fleet, plan, snapshot)
    plan_tools(fleet, plan, snapshot, choose_manager(plan, snapshot))
    plan.notes += chosen.notes
    for service in plan.services:
        stack = chosen.by_service[service.name]
        service.stack, service.lock = snapshot.layout.stacks / stack.id, stack.lock
    occupancy, problems = Occupancy(plan), plan.problems
    if plan.on_gpus and not problems:
        problems += place(occupancy)
    if not problems:
        problems += [
            replace(one, placement_error=True)
            for service in plan.services
            for one in service.spec.placement_errors(service)
        ]
    if not problems:
        problems += judge_loading(plan, occupancy, fleet.locks.values())
    if not problems:
        problems += [*_size_up(plan, occupancy), *_ram_problems(plan, snapshot)]
