"""Making a trial from the control machine, on the host that it names."""

from collections.abc import Iterable, Mapping

from gpufleet.agent import trials
from gpufleet.agent.core.common import HostError
from gpufleet.services.base import Trial
from gpufleet.transport.remote import Remote

CONNECT_SECONDS = 30


def first_error(remotes: Mapping[str, Remote], wanted: Iterable[Trial], on: str | None = None) -> str | None:
    """Make them in turn, until one fails. `on` is for asking whether another host gets the same answers."""
    for trial in wanted:
        host, deadline = on or trial.on, trial.timeout + trials.GRACE_SECONDS + CONNECT_SECONDS
        try:
            error = remotes[host].call(trials.run, deadline)({"only": trial.to_json()})["only"]["error"]
        except HostError as failure:
            error = f"{host} could not be asked: {failure.message}"
        if error:
            return str(error)
    return None
