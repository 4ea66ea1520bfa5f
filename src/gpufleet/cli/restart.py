"""restart."""

from gpufleet.agent.core.common import HostError
from gpufleet.cli.context import Context, report
from gpufleet.cli.installed import installed
from gpufleet.cli.rolling import restarts, roll
from gpufleet.rollout.maintenance import is_in_service


def restart(inventory: str, limit: str | None, service: str | None) -> int:
    context = Context(inventory, limit)
    plan, found, failures = installed(context, service)
    due = {}
    for name, services in found.items():
        if (snapshot := plan[name].snapshot) and snapshot.quarantined and not is_in_service(snapshot):
            failures[name] = HostError("the host has not passed its onboarding", f"invoke onboard {name}")
        else:
            due[name] = [one.name for one in services]
    return report(failures | roll(context, plan, restarts(context, plan, due)))
