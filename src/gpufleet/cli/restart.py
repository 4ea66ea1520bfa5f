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
            continue
        if out := [
            f"{one.name} stays out of traffic: {why}" for one in services if (why := plan[name].unwell.get(one.name))
        ]:
            failures[name] = HostError("; ".join(out), f"See how to mend it: invoke validate --limit {name}")
        if names := [one.name for one in services if one.name not in plan[name].unwell]:
            due[name] = names
    return report(failures | roll(context, plan, restarts(context, plan, due)))
