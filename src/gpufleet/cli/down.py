"""down."""

from gpufleet.agent.actions import lifecycle
from gpufleet.cli.context import Context, report
from gpufleet.fleet.host import LOCAL
from gpufleet.rollout.deadlines import STOP_SECONDS
from gpufleet.transport import leases


def down(inventory: str) -> int:
    context = Context(inventory, local_only=True)
    plan, failures = context.plan(with_peers=False)
    snapshot = plan[LOCAL].snapshot
    if snapshot and (snapshot.installed or snapshot.state.refusal):
        leases.hold(context.remotes[LOCAL], snapshot)
        context.remotes[LOCAL].run(lifecycle.down, STOP_SECONDS)(layout=snapshot.layout)
        print(f"Stopped. The stack and the models stay in {snapshot.layout.prefix}; deploys/remove.py deletes them.")
    elif snapshot:
        print("Nothing is deployed on this machine.")
    return report(failures)
