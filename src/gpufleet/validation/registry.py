"""Registering checks, and loading them from the built-in and the workspace's checks/."""

from __future__ import annotations

import inspect
import runpy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, Unpack, overload

from gpufleet.agent.protocol.results import CommandOutput
from gpufleet.agent.trials import shell
from gpufleet.errors import UsageError, suggest
from gpufleet.plan.model import HostPlan, StackPlan
from gpufleet.resources import BUNDLED, builtin_and_own
from gpufleet.services.base import Label, PlannedService, Service, Trial, trial
from gpufleet.snapshot.host import Snapshot
from gpufleet.validation.findings import Finding

if TYPE_CHECKING:
    from gpufleet.validation.host import Group, Host

# Stands in `needs` for "the host can take its plan".
PLAN = "plan"
COMMAND_SECONDS = 30
COMMAND = Label[CommandOutput]("command")

Kind = TypeVar("Kind", bound=Service)
Findings = Iterable[Finding] | Finding | None
Trials = Callable[[HostPlan], Iterable[Trial]]
JointTrials = Callable[[list[HostPlan], float], Iterable[Trial]]


@dataclass(frozen=True)
class Ran:
    """What a check's command did on the host."""

    status: int
    output: str
    """Both of its streams, without the last newline."""


class Options(TypedDict, total=False):
    needs: Sequence[str]
    """It is skipped if one of these checks failed for the same host, service or stack."""
    consults: Sequence[str]
    """The checks that it may blame with `host.fault`, and whose trials are therefore made with its own."""
    reads: Sequence[str]
    """It is unknown if the probe could not read one of these parts of the snapshot."""
    deep: bool
    """It runs only under --deep."""
    load: bool
    """It judges a burn-in, and runs only with one."""
    reads_log: bool
    """A failure is followed by what the service's log shows."""
    trials: Trials
    """What must be tried on a host before it can be judged."""
    joint_trials: JointTrials
    """The same for hosts together. It gets those that --limit or their groups join, and --timeout."""


@dataclass(eq=False)
class Check:
    id: str
    function: Callable[..., Findings]
    per: Literal["host", "service", "stack", "group"]
    kinds: tuple[type[Service], ...]
    command: list[str] | None
    summary: str
    details: str
    needs: Sequence[str] = ()
    consults: Sequence[str] = ()
    reads: Sequence[str] = ()
    deep: bool = False
    load: bool = False
    reads_log: bool = False
    trials: Trials | None = None
    joint_trials: JointTrials | None = None
    on_host: Callable[[Host], Findings] | None = None
    built_in: bool = False

    def and_on_host(self, function: Callable[[Host], Findings]) -> Check:
        """Give a check of services a part that looks at the host as a whole."""
        self.on_host = function
        return self


@overload
def check(check_id: str, **options: Unpack[Options]) -> Callable[[Callable[[Host], Findings]], Check]: ...


@overload
def check(
    check_id: str, *, command: str | Sequence[str], timeout: int = ..., **options: Unpack[Options]
) -> Callable[[Callable[[Host, Ran], Findings]], Check]: ...


@overload
def check(
    check_id: str, *, services: type[Kind], **options: Unpack[Options]
) -> Callable[[Callable[[Host, PlannedService[Kind]], Findings]], Check]: ...


@overload
def check(
    check_id: str, *, services: Sequence[type[Service]], **options: Unpack[Options]
) -> Callable[[Callable[[Host, PlannedService], Findings]], Check]: ...


@overload
def check(
    check_id: str, *, per: Literal["stack"], **options: Unpack[Options]
) -> Callable[[Callable[[Host, StackPlan | None], Findings]], Check]: ...


@overload
def check(
    check_id: str, *, per: Literal["group"], **options: Unpack[Options]
) -> Callable[[Callable[[Group], Findings]], Check]: ...


def check(
    check_id: str,
    *,
    per: Literal["host", "stack", "group"] = "host",
    services: type[Service] | Sequence[type[Service]] = (),
    command: str | Sequence[str] | None = None,
    timeout: int = COMMAND_SECONDS,
    **options: Unpack[Options],
) -> Callable[[Any], Check]:
    """Make a check of a function that yields findings. If it yields nothing it passes, with its docstring's first line.

    It is `function(host)`, or else:
    - with `command`, which is shell text or a list of words, `function(host, ran)`;
    - with `services`, a kind or a list of kinds, `function(host, service)` for each service of those kinds;
    - with `per="stack"`, `function(host, stack)` for each stack. One for which it yields nothing gets no finding;
    - with `per="group"`, `function(group)` for each group of the inventory.
    """
    if not isinstance(check_id, str):
        raise TypeError('give it an id: @check("site.name")')
    if per not in ("host", "stack", "group") or (per != "host" and (services or command)):
        raise ValueError('per is "stack" or "group", and goes with neither services nor command')
    if command is not None and (services or not command or not 0 < timeout <= 86400):
        raise ValueError("a command is not empty, has a timeout of up to a day, and is not for services")
    words = None if command is None else ["sh", "-c", command] if isinstance(command, str) else list(map(str, command))
    if words:
        label = COMMAND.of(check_id)
        options["trials"] = lambda host: [trial(shell.run, host.host.name, label)(command=words, timeout=timeout)]

    def register(function: Callable[..., Findings]) -> Check:
        summary, _, rest = inspect.cleandoc(function.__doc__ or "It holds.").partition("\n")
        kinds = (services,) if isinstance(services, type) else tuple(services)
        scope: Any = "service" if services else per
        return Check(check_id, function, scope, kinds, words, summary, " ".join(rest.split()), **options)

    return register


@cache
def load_checks(workspace: Path) -> dict[str, Check]:
    checks: dict[str, Check] = {}
    origins: dict[str, Path] = {}
    for path in (path for folder in builtin_and_own(workspace, "checks") for path in sorted(folder.glob("[!._]*.py"))):
        try:
            names = runpy.run_path(str(path))
        except Exception as error:
            raise UsageError(f"{path} cannot be loaded: {type(error).__name__}: {error}") from None
        values = [one for value in names.values() for one in (value if isinstance(value, list) else [value])]
        for found in (value for value in values if isinstance(value, Check)):
            if checks.setdefault(found.id, found) is not found:
                raise UsageError(f"the check id {found.id} is used twice: in {origins[found.id]} and in {path}")
            origins[found.id], found.built_in = path, path.parent == BUNDLED / "checks"
    for found in checks.values():
        for need in {*found.needs, *found.consults} - {PLAN, *checks}:
            raise UsageError(
                f"{origins[found.id]}: {found.id} needs the unknown check {need!r}. {suggest(need, checks)}"
            )
        for part in set(found.reads) - Snapshot.model_fields.keys():
            fix = suggest(part, Snapshot.model_fields)
            raise UsageError(f"{origins[found.id]}: {found.id} reads the unknown part {part!r}. {fix}")
    try:
        TopologicalSorter({found.id: found.needs for found in checks.values()}).prepare()
    except CycleError as error:
        raise UsageError(f"these checks need each other: {', '.join(error.args[1][1:])}") from None
    return checks


def select_checks(checks: dict[str, Check], only: str | None) -> set[str]:
    """`only` has ids and prefixes, such as "host.disk,fastchat"."""
    if only is None:
        return set(checks)
    chosen: set[str] = set()
    for word in map(str.strip, only.split(",")):
        prefix = word.removesuffix("*").removesuffix(".")
        found = {name for name in checks if name == prefix or name.startswith(f"{prefix}.")}
        if not found:
            fix = suggest(word, {*checks, *(name.partition(".")[0] for name in checks)})
            raise UsageError(f"--only {word!r} matches no check\n  fix: {fix}")
        chosen |= found
    return chosen
