"""Where gpufleet's own tools come from: supervisord, and the client that downloads models."""

from contextlib import suppress

from gpufleet.errors import UsageError
from gpufleet.fleet.fleet import Fleet
from gpufleet.plan.model import HostPlan, StackPlan
from gpufleet.settings import in_workspace
from gpufleet.snapshot.host import Snapshot
from gpufleet.snapshot.stacks import Build
from gpufleet.stacks.bundle import Bundle
from gpufleet.stacks.lock import tools_lock


def _is_obtainable(tools: StackPlan, fleet: Fleet, plan: HostPlan, snapshot: Snapshot) -> bool:
    folder = plan.host.settings.bundle
    if not folder or tools.id in snapshot.built_stacks:
        return True
    with suppress(UsageError):  # a damaged bundle stops a deploy, and no validation
        return Bundle(in_workspace(fleet.workspace, folder)).has_stack(tools.lock, set(snapshot.cached))
    return False


def plan_tools(fleet: Fleet, plan: HostPlan, snapshot: Snapshot, manager: str) -> None:
    """Give the plan its tools stack. Only a release under supervisord needs that at all times."""
    build = Build(accelerator="cpu", ops=[], architectures=[], cpu_type=None)
    plan.tools = tools = StackPlan(tools_lock(fleet.locks), build, "it has supervisord")
    if manager != "supervisor" or not plan.services:
        return
    # A bundle from before there was a tools stack must still deploy.
    if not (plan.stack and plan.stack.lock.version_of("supervisor")) or _is_obtainable(tools, fleet, plan, snapshot):
        plan.stacks[tools.id] = tools
