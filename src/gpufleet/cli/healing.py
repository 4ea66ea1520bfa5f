"""Doing what healing has decided."""

from contextlib import suppress

from gpufleet.agent.actions import release
from gpufleet.agent.core.common import HostError
from gpufleet.cli.context import Context
from gpufleet.cli.repair import apply_repairs
from gpufleet.cli.rolling import restarts, roll
from gpufleet.diagnosis.quoting import mask
from gpufleet.plan.model import Plan
from gpufleet.rollout import traffic
from gpufleet.rollout.deadlines import STORED_STEP_SECONDS
from gpufleet.rollout.gateways import Gateways
from gpufleet.text import printable
from gpufleet.transport import leases
from gpufleet.transport.reply import StepFailed
from gpufleet.watch.healing import Decision, Withdrawal
from gpufleet.watch.rounds import Healed


def _hold(context: Context, plan: Plan, names: list[str]) -> bool:
    """False if a deploy has come since the round. The next round decides anew."""
    with suppress(StepFailed):
        for name in names:
            snapshot = plan[name].snapshot
            assert snapshot
            if plan[name].host.deployed:
                leases.hold(context.remotes[name], snapshot)
        return True
    return False


def _withdraw(context: Context, plan: Plan, withdrawal: Withdrawal) -> None:
    gateways = Gateways(context.fleet, plan, context.remotes)
    for member in withdrawal.members:
        snapshot = plan[member.host].snapshot
        assert snapshot
        with gateways.following(member.host, snapshot):
            traffic.take_out(context.remotes, [member], None)
            traffic.drain(context.remotes, [member], None)
            step = context.remotes[member.host].run(release.withdraw_replicas, STORED_STEP_SECONDS)
            step(snapshot.layout, {member.name: withdrawal.reason})


def heal(context: Context, plan: Plan, decision: Decision) -> Healed:
    failures: dict[str, HostError] = {}
    yielded: set[str] = set()

    def may_change(names: list[str], covering: list[str]) -> bool:
        try:
            is_held = _hold(context, plan, [*names, *covering])
        except HostError as failure:
            failures[names[0]], is_held = failure, False
        yielded.update(() if is_held or names[0] in failures else names)
        return is_held

    try:
        for withdrawal in decision.withdrawals:
            hosts = [one.host for one in withdrawal.members]
            try:
                # The covering hosts too, so that no deploy restarts them on the strength of this replica.
                if may_change(hosts, withdrawal.covering):
                    _withdraw(context, plan, withdrawal)
            except HostError as failure:
                failures[hosts[0]] = failure
        leases.release()
        returns = {name: own for name, own in decision.returns.items() if may_change([name, *plan[name].partners], [])}
        failures |= roll(context, plan, restarts(context, plan, returns), one_change=False) if returns else {}
        repairs = {name: own for name, own in decision.repairs.items() if may_change([name, *plan[name].partners], [])}
        failures |= apply_repairs(context, plan, repairs)[1] if repairs else {}
    finally:
        leases.release()
    said = {name: one.reason if isinstance(one, StepFailed) else one.message for name, one in failures.items()}
    return Healed(
        done=[(name, step) for name, step in decision.steps if name not in {*failures, *yielded}],
        put_off=[(name, step) for name, step in decision.steps if name in yielded],
        failures={name: (mask(printable(said[name])), one.fix) for name, one in failures.items()},
    )
