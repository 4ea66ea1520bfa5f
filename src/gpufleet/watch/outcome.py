"""How a round's healing has ended."""

from collections.abc import Mapping

from gpufleet.agent.core import lease
from gpufleet.agent.core.common import HostError
from gpufleet.diagnosis.quoting import mask
from gpufleet.text import printable
from gpufleet.transport.reply import StepFailed
from gpufleet.watch.healing import Decision
from gpufleet.watch.rounds import Healed


def _message(failure: HostError) -> str:
    return mask(printable(failure.reason if isinstance(failure, StepFailed) else failure.message))


def outcome(first: Decision, decision: Decision, failures: Mapping[str, HostError]) -> Healed:
    """`decision` is the part of `first` that was acted on. Yielding to a deploy is no failure."""
    failures = {name: one for name, one in failures.items() if lease.REFUSAL not in _message(one)}
    # A lease that cannot be had for another reason counts as a try, or each round would report it anew.
    tried = first.steps if failures and not decision.steps else decision.steps
    return Healed(
        done=[(name, step) for name, step in decision.steps if name not in failures],
        put_off=[one for one in first.steps if one not in tried],
        withdrawn=[(one.host, one.name) for out in decision.withdrawals for one in out.members],
        failures={name: (_message(one), one.fix) for name, one in failures.items()},
    )
