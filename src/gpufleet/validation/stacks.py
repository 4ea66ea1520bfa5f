"""Which of a host's stacks a check of stacks looks at."""

from collections.abc import Sequence

from gpufleet.plan.model import HostPlan, StackPlan
from gpufleet.services.base import PlannedService


def all_stacks(plan: HostPlan) -> Sequence[StackPlan | None]:
    """None stands for the environment of a host that is not deployed to."""
    return list(plan.stacks.values()) or [None]


def stacks_behind(plan: HostPlan, service: PlannedService | None) -> Sequence[StackPlan | None]:
    """Those that a check of that service, or else of the whole host, rests on."""
    own = [stack for stack in plan.stacks.values() if service and stack.id == service.stack.name]
    return own or all_stacks(plan)
