"""What must be tried and not just read. A trial is a function that returns what it saw, or raises HostError.

Releases store their readiness probes and drain actions, so those keep their names and arguments.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Mapping

from ..core.common import at_once
from ..main import call

if TYPE_CHECKING:
    from ..protocol.releases import TrialCall
    from ..protocol.results import Result

# Beyond a trial's own timeout, so that it can give its own, better account of the wait.
GRACE_SECONDS = 10
# The names that releases store for functions that are not under trials/.
ALIASES = {
    "draining.gateway": "actions.routing.drain",
    "draining.worker": "actions.drain.worker",
    "draining.torchserve": "actions.drain_torchserve.drain",
    "draining.engine": "actions.drain_engine.drain",
}


def path_of(action: str) -> str:
    """Where in the agent a trial's function is."""
    return ALIASES.get(action, f"trials.{action}")


def action_for(function: Callable[..., Any]) -> str:
    """The name under which a trial's function is sent and stored."""
    path = f"{function.__module__.partition('.agent.')[2]}.{function.__name__}"
    for action in (*ALIASES, path.partition(".")[2]):
        if path_of(action) == path:
            return action
    raise TypeError(f"{function.__module__}.{function.__name__} is neither in agent/trials nor among its ALIASES")


def run(trials: Mapping[str, TrialCall]) -> dict[str, Result]:
    """Run all at once. Each result has `error`, which is None if all went well."""
    jobs = {
        key: partial(call, path_of(trial["action"]), {**trial["arguments"], "timeout": trial["timeout"]})
        for key, trial in trials.items()
    }
    results, errors = at_once(jobs, max((trial["timeout"] for trial in trials.values()), default=0) + GRACE_SECONDS)
    found: dict[str, Any] = {key: {"error": errors.get(key), **results.get(key, {})} for key in trials}
    return found
