"""The one result type."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

Status = Literal["fail", "unknown", "warn", "pass", "skip"]


@dataclass(frozen=True)
class Repair:
    """A safe way to fix a failure."""

    action: Literal["unlock", "fix", "restore", "rebuild stack", "rebuild ops", "restart"]
    target: str = ""
    """The lock's path, or the service's name."""


@dataclass(frozen=True)
class Finding:
    status: Status
    message: str
    fix: str = ""
    host: str = ""
    check: str = ""
    cause: "Finding | None" = None
    """The failure that it was skipped for."""
    service: str = ""
    repair: Repair | None = None

    def with_repair(self, repair: Repair) -> "Finding":
        return replace(self, repair=repair)

    def to_json(self) -> dict[str, str]:
        return {"host": self.host, "check": self.check, "status": self.status, "message": self.message, "fix": self.fix}


def ok(message: str) -> Finding:
    return Finding("pass", message)


def warn(message: str, fix: str) -> Finding:
    return Finding("warn", message, fix)


def fail(message: str, fix: str) -> Finding:
    return Finding("fail", message, fix)


def unknown(message: str, fix: str = "") -> Finding:
    """It could not be measured."""
    return Finding("unknown", message, fix)


def skip(message: str) -> Finding:
    """It does not apply."""
    return Finding("skip", message)


def blocked(cause: Finding) -> Finding:
    """What it rests on has failed."""
    return Finding("skip", f"it rests on {cause.check} of {cause.host}", cause=cause)


def all_well(findings: Iterable[Finding], strict: bool) -> bool:
    faults = ("fail", "warn", "unknown") if strict else ("fail",)
    return not any(finding.status in faults for finding in findings)
