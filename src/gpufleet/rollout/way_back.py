"""A rollback of replicas that span hosts. The releases that it returns to may pair the hosts otherwise than now."""

from collections.abc import Mapping

from gpufleet.agent.actions import release
from gpufleet.agent.core.common import HostError
from gpufleet.plan.model import Plan
from gpufleet.rollout.snapshots import PATIENT_SECONDS
from gpufleet.services.spans import SETTINGS, Span, installed_spans
from gpufleet.transport.remote import Remote, on_each

Spans = Mapping[str, Mapping[str, Span]]
"""By host, and then by service."""


def spans_on_the_way_back(plan: Plan, remotes: Mapping[str, Remote], due: list[str]) -> Spans:
    def ask(name: str) -> dict[str, Span]:
        snapshot = plan[name].snapshot
        assert snapshot
        texts = remotes[name].call(release.files_on_the_way_back, PATIENT_SECONDS)(snapshot.layout, SETTINGS)
        return {service: span for service, text in texts.items() if (span := Span.of(text))}

    found, failures = on_each(due, ask)
    for name, failure in failures.items():
        raise HostError(f"nothing was rolled back: {name}: {failure.message}", failure.fix)
    return found


def pair_up(plan: Plan, back: Spans) -> dict[str, set[str]]:
    """Make partners of the hosts that return to one replica. Return each host's spans that stay as they are.

    Raise HostError if a host would return to a replica, and another of that replica's hosts would not.
    """
    now = {name: installed_spans(host.snapshot) for name, host in plan.items() if host.snapshot}
    then = {**now, **back}
    for name, spans in back.items():
        for service, span in (item for item in spans.items() if item not in now[name].items()):
            for other in span.hosts:
                if then.get(other, {}).get(service) != span:
                    message = f"nothing was rolled back: {service} on {name} would need {other}, which does not go back"
                    raise HostError(f"{message} with it", "Change the inventory back, and deploy.")
                if other != name:
                    plan[name].partners[other], plan[other].partners[name] = plan[other], plan[name]
    return {name: {one for one, span in spans.items() if now[name].get(one) == span} for name, spans in back.items()}
