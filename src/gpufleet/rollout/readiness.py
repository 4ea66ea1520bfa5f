"""Trying services before their start, and waiting until they answer after it."""

from collections.abc import Mapping

from gpufleet.agent import trials as agent_trials
from gpufleet.agent.core.common import HostError
from gpufleet.agent.protocol.releases import Health
from gpufleet.agent.trials import readiness
from gpufleet.diagnosis import diagnose_text
from gpufleet.plan.health_record import health_of
from gpufleet.services.base import PlannedService
from gpufleet.settings import Invalid
from gpufleet.transport.remote import Remote
from gpufleet.transport.reply import StepFailed

UPSTREAM_ATTEMPTS = 3


def health_or_failure(services: list[PlannedService]) -> Health:
    try:
        return health_of(services)
    except Invalid as error:
        raise HostError(str(error), error.fix) from None


def round_seconds(health: Health) -> int:
    """The longest that trying each service once can take."""
    return int(sum(2 * trial["timeout"] for one in health.values() for trial in one["ready"].values())) + 60


def wait_seconds(health: Health) -> int:
    return int(max((one["start_timeout"] for one in health.values()), default=0)) + round_seconds(health)


def diagnosed_failure(message: str, logs: Mapping[str, str]) -> HostError:
    causes = {name: cause for name, log in logs.items() for cause in diagnose_text(log).causes[:1]}
    lines = [f"the log of {name} shows {one.check}: {one.message}\n> {one.quote}" for name, one in causes.items()]
    return HostError("\n".join([message, *lines]), " ".join(dict.fromkeys(one.fix for one in causes.values())))


def wait_until_ready(remote: Remote, services: list[PlannedService]) -> None:
    if not services:
        return
    health, layout = health_or_failure(services), services[0].layout
    try:
        remote.run(readiness.wait, wait_seconds(health))(layout=layout, wanted=health)
    except StepFailed as failure:
        logs = remote.call(readiness.logs_of_unready, round_seconds(health))(layout=layout, wanted=health)
        raise diagnosed_failure(failure.message, logs) from None


def _reach_upstreams(remote: Remote, services: list[PlannedService]) -> None:
    """Without them, neither the new release nor the old one would come up. Those that start now cannot be asked yet."""
    needs = {peer: one for one in services for peer in one.spec.depends_on(one.upstreams) if peer not in services}
    for peer, service in needs.items():
        trials = {str(index): trial.to_json() for index, trial in enumerate(peer.spec.readiness_probes(peer))}
        seconds = round_seconds({"": {"ready": trials, "start_timeout": 0, "retry_line": None}})
        for _ in range(UPSTREAM_ATTEMPTS):
            results = remote.call(agent_trials.run, seconds)(trials=trials).values()
            if not (error := next(filter(None, (result["error"] for result in results)), None)):
                break
        else:
            message = f"{service.name} needs {peer.label}, which does not answer: {error}"
            raise HostError(message, f"Bring that back, or deploy {peer.host} first. No service was touched.")


def preflight(remote: Remote, services: list[PlannedService]) -> None:
    """Of the services that are about to start."""
    _reach_upstreams(remote, services)
    for service in services:
        for trial in service.spec.preflight_trials(service):
            result = remote.call(agent_trials.run, 2 * trial.timeout)(trials={"only": trial.to_json()})["only"]
            if result["error"]:
                raise HostError(f"{service.name}: {result['error']}", "Correct the inventory. No service was touched.")
