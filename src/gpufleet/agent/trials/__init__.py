"""What must be tried and not just read. A trial is a function that returns what it saw, or raises HostError.

Releases store their ready and drain trials, so those keep their names and arguments.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Mapping

from ..core.common import Json, at_once
from ..main import call

if TYPE_CHECKING:
    from ..protocol.releases import TrialCall

# Beyond a trial's own timeout, so that it can give its own, better account of the wait.
GRACE_SECONDS = 10
# The names that releases store for functions that are not under trials/.
ALIASES = {"draining.worker": "actions.drain.worker"}


def path_of(action: str) -> str:
    """Where in the agent a trial's function is."""
    return ALIASES.get(action, f"trials.{action}")


def run(trials: Mapping[str, TrialCall]) -> dict[str, Json]:
    """Run all at once.

    Each result has `error`, which is None if all went well. `patience` beside an error says for how many seconds
    a starting service may have it.
    """
    jobs = {
        key: partial(call, path_of(trial["action"]), {**trial["arguments"], "timeout": trial["timeout"]})
        for key, trial in trials.items()
    }
    results, errors = at_once(jobs, max((trial["timeout"] for trial in trials.values()), default=0) + GRACE_SECONDS)
    return {key: {"error": errors.get(key), **results.get(key, {})} for key in trials}
