"""Doing what healing has decided."""

from collections.abc import Callable

from gpufleet.agent.actions import release
from gpufleet.agent.core.common import HostError
from gpufleet.cli.context import Context
from gpufleet.cli.repair import apply_repairs
from gpufleet.cli.rolling import restarts, roll
from gpufleet.plan.model import Plan
from gpufleet.plan.spans import with_partners
from gpufleet.plan.withdrawals import running_on
from gpufleet.rollout import traffic
from gpufleet.rollout.deadlines import STORED_STEP_SECONDS
from gpufleet.rollout.gateways import Gateways
from gpufleet.transport import leases
from gpufleet.transport.remote import on_each
from gpufleet.watch.healing import Decision, Withdrawal
from gpufleet.watch.outcome import outcome
from gpufleet.watch.rounds import Healed


def _hold(context: Context, plan: Plan, decision: Decision) -> tuple[set[str], dict[str, HostError]]:
    """The covering hosts too, so that no deploy restarts them on the strength of a replica that is about to go."""

    def hold(name: str) -> None:
        if (snapshot := plan[name].snapshot) and plan[name].host.deployed:
            leases.hold(context.remotes[name], snapshot)

    names = with_partners(plan, [name for name, _ in decision.steps])
    held, failures = on_each({*names, *(name for one in decision.withdrawals for name in one.covering)}, hold)
    return set(held), failures


def _withdraw(context: Context, plan: Plan, gateways: Gateways, withdrawal: Withdrawal) -> None:
    for member in withdrawal.members:
        host = plan[member.host]
        assert host.snapshot
        faulty = [uuid for uuid in running_on(host, member) if uuid in withdrawal.faulty]
        with gateways.following(member.host, host.snapshot):
            traffic.take_out(context.remotes, [member], None)
            traffic.drain(context.remotes, [member], None)
            step = context.remotes[member.host].run(release.withdraw_replica, STORED_STEP_SECONDS)
            step(host.snapshot.layout, member.name, withdrawal.reason, faulty)


def _apply(context: Context, plan: Plan, decision: Decision) -> dict[str, HostError]:
    gateways, failures = Gateways(context.fleet, plan, context.remotes), {}
    for withdrawal in decision.withdrawals:
        try:
            _withdraw(context, plan, gateways, withdrawal)
        except HostError as failure:
            failures[withdrawal.members[0].host] = failure
    if decision.returns:
        failures |= roll(context, plan, restarts(context, plan, decision.returns), one_change=False)
    return failures | (apply_repairs(context, plan, decision.repairs)[1] if decision.repairs else {})


def heal(context: Context, plan: Plan, first: Decision, decide_again: Callable[[], tuple[Plan, Decision]]) -> Healed:
    """Look again under the leases, so as to act neither on one bad answer nor on what a deploy has changed."""
    try:
        held, failures = _hold(context, plan, first)
        decision = Decision()
        if not failures:
            plan, second = decide_again()
            decision = second.within(first, held)
            failures = _apply(context, plan, decision)
    finally:
        leases.release()
    return outcome(first, decision, failures)
