"""Trying services before their start, and waiting until they answer after it."""

from gpufleet.agent.common import Failure
from gpufleet.diagnosis import diagnose_text
from gpufleet.fleet.settings import Invalid
from gpufleet.probe.remote import Remote
from gpufleet.probe.reply import Unreachable
from gpufleet.services.base import Placed


def wait_until_ready(remote: Remote, services: list[Placed]) -> None:
    if not services:
        return
    try:
        trials = {service.name: service.spec.ready_trials(service) for service in services}
    except Invalid as error:
        raise Failure(str(error), error.fix) from None
    wanted = [
        {
            "name": service.name,
            "start_timeout": service.spec.start_timeout,
            "retry_line": service.spec.retry_line,
            "ready": {str(index): trial.to_json() for index, trial in enumerate(trials[service.name])},
        }
        for service in services
    ]
    last_round = sum(2 * trial.timeout for found in trials.values() for trial in found) + 60
    deadline = max(service.spec.start_timeout for service in services) + last_round
    try:
        remote.do("waiting.wait", deadline, layout=services[0].layout, wanted=wanted)
    except Unreachable:
        raise
    except Failure as failure:
        logs = remote.ask("logs.of_unready", last_round, layout=services[0].layout, wanted=wanted)
        causes = {name: cause for name, log in logs.items() for cause in diagnose_text(log).causes[:1]}
        lines = [f"the log of {name} shows {one.check}: {one.message}\n> {one.quote}" for name, one in causes.items()]
        raise Failure(
            "\n".join([failure.message, *lines]), " ".join(dict.fromkeys(one.fix for one in causes.values()))
        ) from None


def preflight(remote: Remote, services: list[Placed]) -> None:
    for service in services:
        for trial in service.spec.preflight_trials(service):
            result = remote.ask("trials.run", 2 * trial.timeout, trials={"only": trial.to_json()})["only"]
            if result["error"]:
                raise Failure(f"{service.name}: {result['error']}", "Correct the inventory. No service was touched.")
