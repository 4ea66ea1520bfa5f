"""Making a trial from the control machine, on the host that it names."""

from collections.abc import Iterable, Mapping

from gpufleet.agent import trials
from gpufleet.agent.core.common import HostError
from gpufleet.agent.protocol.results import Result
from gpufleet.services.base import Trial
from gpufleet.transport.remote import Remote

CONNECT_SECONDS = 30


def result_of(remotes: Mapping[str, Remote], trial: Trial, on: str | None = None) -> Result:
    """`on` is for asking whether another host gets the same answers."""
    host, deadline = on or trial.on, trial.timeout + trials.GRACE_SECONDS + CONNECT_SECONDS
    try:
        return remotes[host].call(trials.run, deadline)({"only": trial.to_json()})["only"]
    except HostError as failure:
        return {"error": f"{host} could not be asked: {failure.message}"}


def first_error(remotes: Mapping[str, Remote], wanted: Iterable[Trial], on: str | None = None) -> str | None:
    """Make them in turn, until one fails."""
    return next(filter(None, (result_of(remotes, trial, on)["error"] for trial in wanted)), None)
