"""Errors that are shown to the user as they are, with no traceback."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches


class UsageError(Exception):
    """Bad usage or a bad inventory: exit status 2."""


@dataclass(frozen=True)
class PlanProblem:
    """Why a host cannot take what was asked, or what its user should know."""

    check: str
    message: str
    fix: str
    silent_peer: str | None = None
    """The host whose silence is the real cause."""
    rests_on: tuple[str, ...] = ()
    """Checks whose failure is the real cause."""
    unmeasured: bool = False
    """It stops a deploy, but is no known fault."""
    placement_error: bool = False
    """A service made it, so the stack alone can still be installed."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The nearest spelling of `word`, or else the choices."""
    choices = sorted(known)
    if nearest := get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    if not choices:
        return "There is none to choose from."
    return f"Choose from: {', '.join(choices[:30])}{', ...' if len(choices) > 30 else ''}."
