"""Which of a host's stacks a check of stacks looks at."""

from collections.abc import Sequence

from gpufleet.agent.core.fingerprint import RECORD
from gpufleet.plan.model import HostPlan, StackPlan
from gpufleet.services.base import PlannedService
from gpufleet.snapshot.stacks import Runtime


def all_stacks(plan: HostPlan) -> Sequence[StackPlan | None]:
    """None stands for the environment of a host that is not deployed to."""
    return list(plan.stacks.values()) or [None]


def stacks_behind(plan: HostPlan, service: PlannedService | None) -> Sequence[StackPlan | None]:
    """List the stacks that a check of that service, or else of the whole host, rests on."""
    stack = plan.stack_of(service) if service else plan.torch_stack
    return [stack] if stack else all_stacks(plan)


def runtime_in(plan: HostPlan, stack: StackPlan | None) -> Runtime:
    """Return what the probe found of a stack, or of the environment of a host that is not deployed to."""
    return (plan.installed(stack) if stack else plan.runtime) or Runtime()


def rebuild_by_hand(plan: HostPlan, stack: StackPlan, deploy: str) -> str:
    installed = plan.installed(stack)
    assert plan.snapshot and installed
    return f"To build the stack anew, delete {plan.snapshot.layout.stacks / installed.id / RECORD}, then: {deploy}"
