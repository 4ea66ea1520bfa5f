"""Typed calls to the functions of agent/trials, and the labels under which checks read their results."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, Protocol

from typing_extensions import TypeVar

from gpufleet.agent.protocol.releases import TrialCall
from gpufleet.agent.protocol.results import HttpStatus, Result
from gpufleet.agent.trials import action_for, web
from gpufleet.services.base.instances import PlannedService

P = ParamSpec("P")
R = TypeVar("R", bound=Result)
Found = TypeVar("Found", bound=Result, default=Any)


@dataclass(frozen=True)
class Label(Generic[Found]):
    """Names a trial among those of one service or one host, and gives its result a type."""

    name: str

    def of(self, which: str) -> Label[Found]:
        """One of several of its sort, such as one for each GPU."""
        return Label(f"{self.name} {which}")


@dataclass(frozen=True)
class Trial(Generic[Found]):
    """A call to a function of the agent, made on the host `on`. `trial` makes one, and explains the fields."""

    on: str
    function: Callable[..., Found]
    arguments: dict[str, Any]
    timeout: int
    label: Label[Found]
    read_by: Sequence[str]
    also_for: Sequence[PlannedService]
    with_hosts: Sequence[str]
    alone: bool

    @property
    def action(self) -> str:
        return action_for(self.function)

    def to_json(self) -> TrialCall:
        return {"action": self.action, "arguments": self.arguments, "timeout": self.timeout}


def trial(
    function: Callable[P, R],
    on: str,
    label: Label[R] | None = None,
    *,
    read_by: Sequence[str] = (),
    also_for: Sequence[PlannedService] = (),
    with_hosts: Sequence[str] = (),
    alone: bool = False,
) -> Callable[P, Trial[R]]:
    """Describe a call: `trial(web.answers, host)(url=url, statuses=[200], timeout=5)`.

    A check finds the result by `label`. A validation leaves the trial out if the service's host, and those of
    `also_for`, ignore every check in `read_by`. `with_hosts` are all that take part in a trial that hosts make
    together. With `alone`, no other trial runs on the host meanwhile, as one that times something needs.
    """

    def with_arguments(*args: P.args, **kwargs: P.kwargs) -> Trial[R]:
        named: dict[str, Any] = inspect.signature(function).bind(*args, **kwargs).arguments if args else kwargs
        timeout, own = named.pop("timeout"), label or Label(action_for(function))
        return Trial(on, function, named, timeout, own, read_by, also_for, with_hosts, alone)

    return with_arguments


class Results(Protocol):
    def __call__(self, subject: PlannedService | str, label: Label[R], /) -> R | None:
        """The result of a service's or a host's trial, if it was made."""


ANSWERS = Label[HttpStatus]("answers")


def answers_trial(planned: PlannedService, page: str, statuses: Sequence[int]) -> Trial[HttpStatus]:
    """A GET of one of its pages, by which a service that runs is told from one that is frozen."""
    return trial(web.answers, planned.host, ANSWERS, read_by=("service.running", "host.ports"))(
        url=planned.url + page, statuses=list(statuses), timeout=web.CALL_SECONDS
    )
