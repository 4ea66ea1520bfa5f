"""Registering checks, and loading them from the built-in and the workspace's checks/."""

from __future__ import annotations

import inspect
import runpy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from gpufleet.errors import UsageError, suggest
from gpufleet.resources import BUNDLED, builtin_and_own
from gpufleet.snapshot.host import Snapshot

if TYPE_CHECKING:
    from gpufleet.services.base import Service
    from gpufleet.validation.findings import Finding

# Stands in `needs` for "the host can take its plan".
PLAN = "plan"
COMMAND_SECONDS = 30


@dataclass(frozen=True)
class Ran:
    """What a check's command did on the host."""

    status: int
    output: str
    """Both of its streams, without the last newline."""


@dataclass
class Check:
    id: str
    needs: Sequence[str]
    reads: Sequence[str]
    kinds: tuple[type[Service], ...]
    summary: str
    details: str
    deep: bool
    reads_log: bool
    command: list[str] | None
    timeout: int
    on_service: Callable[..., Iterable[Finding]] | None = None
    on_host: Callable[..., Iterable[Finding]] | None = None
    built_in: bool = False
    per: str = "host"

    def and_on_host(self, function: Callable[..., Iterable[Finding]]) -> Check:
        """Give a check of services a part that looks at the host as a whole."""
        self.on_host = function
        return self


def check(
    check_id: str,
    *,
    needs: Sequence[str] = (),
    reads: Sequence[str] = (),
    services: Sequence[type[Service]] = (),
    per: Literal["host", "stack"] = "host",
    deep: bool = False,
    reads_log: bool = False,
    command: str | Sequence[str] | None = None,
    timeout: int = COMMAND_SECONDS,
) -> Callable[[Callable[..., Iterable[Finding]]], Check]:
    """Make a check of `function(host)` or, with `services`, of `function(host, service)` for each of those kinds.

    It is skipped if a check in `needs` failed for the same host or service, and unknown if the probe could not
    read a part of the snapshot in `reads`. If it yields nothing it passes, with its docstring's first line.
    With `deep`, it runs only under --deep. With `reads_log`, a failure is followed by what the service's log shows.
    With `command`, which is shell text or a list of words, it is `function(host, ran)`.
    """
    if not isinstance(check_id, str):
        raise TypeError('give it an id: @check("site.name")')
    if command is not None and (services or not command or not 0 < timeout <= 86400):
        raise ValueError("a command is not empty, has a timeout of up to a day, and is not for services")
    words = None if command is None else ["sh", "-c", command] if isinstance(command, str) else list(map(str, command))

    def register(function: Callable[..., Iterable[Finding]]) -> Check:
        summary, _, details = inspect.cleandoc(function.__doc__ or "It holds.").partition("\n")
        parts = (function, None) if services else (None, function)
        texts = (summary, " ".join(details.split()))
        made = Check(check_id, needs, reads, tuple(services), *texts, deep, reads_log, words, timeout, *parts)
        made.per = per
        return made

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
        for found in (value for value in names.values() if isinstance(value, Check)):
            if checks.setdefault(found.id, found) is not found:
                raise UsageError(f"the check id {found.id} is used twice: in {origins[found.id]} and in {path}")
            origins[found.id], found.built_in = path, path.parent == BUNDLED / "checks"
    for found in checks.values():
        for need in set(found.needs) - {PLAN, *checks}:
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
