"""restart."""

from gpufleet.agent.actions import lifecycle
from gpufleet.agent.core.common import HostError
from gpufleet.cli.context import Context, report
from gpufleet.cli.installed import installed
from gpufleet.rollout.maintenance import is_in_service
from gpufleet.rollout.readiness import wait_until_ready
from gpufleet.transport import leases
from gpufleet.transport.remote import on_each

RESTART_SECONDS = 900


def restart(inventory: str, limit: str | None, service: str | None) -> int:
    context = Context(inventory, limit)
    plan, found, failures = installed(context, service)

    def start_again(name: str) -> None:
        names, snapshot = [one.name for one in found[name]], plan[name].snapshot
        assert snapshot
        if snapshot.quarantined and not is_in_service(snapshot):
            raise HostError("it has not passed its onboarding", f"invoke onboard {name}")
        leases.hold(context.remotes[name], snapshot)
        context.remotes[name].run(lifecycle.restart, RESTART_SECONDS)(layout=found[name][0].layout, names=names)

    def wait(name: str) -> None:
        # It comes back as it was deployed, which may not be where the inventory now has it.
        moved = [one for one in found[name] if plan[name].is_undeployed(one) and not one.listener]
        wait_until_ready(context.remotes[name], [one for one in found[name] if one not in moved])
        if moved:
            message = f"{moved[0].name} was restarted with earlier settings than the inventory's, and was not tried"
            raise HostError(message, f"invoke deploy --limit {name}")

    restarted, refused = on_each(found, start_again)
    silent = on_each(restarted, wait)[1]
    return report(failures | refused | silent)
