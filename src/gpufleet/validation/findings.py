"""The one result type."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

Status = Literal["fail", "unknown", "warn", "pass", "skip"]
# The labels that a measurement's Prometheus series has anyway.
OWN_LABELS = ("host", "check", "name", "unit")


@dataclass(frozen=True)
class Measurement:
    """A number that a check found. `labels` tell apart those of one name on one host."""

    name: str
    value: float
    unit: str = ""
    labels: Mapping[str, str] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not (self.name and isinstance(self.name, str) and isinstance(self.unit, str)):
            raise ValueError("a measurement's name and unit are text, and its name is not empty")
        if isinstance(self.value, bool) or not isinstance(self.value, int | float) or not math.isfinite(self.value):
            raise ValueError(f"the value of the measurement {self.name} is {self.value!r}, not a finite number")
        for label in self.labels:
            if label in OWN_LABELS or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", label):
                rule = f"letters, digits and _, and is none of {', '.join(OWN_LABELS)}"
                raise ValueError(f"the measurement {self.name} has the label {label!r}; a label has only {rule}")
        object.__setattr__(self, "labels", {label: str(text) for label, text in self.labels.items()})


@dataclass(frozen=True)
class Repair:
    """A safe way to fix a failure."""

    action: Literal["unlock", "fix", "restore", "rebuild stack", "rebuild ops", "restart"]
    target: str = ""
    """The build lock's path, or the service's name."""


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
    measurements: tuple[Measurement, ...] = ()
    is_gap: bool = False
    """It skips something that does apply, and so every report shows it."""

    def with_repair(self, repair: Repair) -> "Finding":
        return replace(self, repair=repair)

    def about(self, host: str) -> "Finding":
        """Address a finding of a group's check to one of its hosts."""
        return replace(self, host=host)

    def to_json(self) -> dict[str, Any]:
        texts = {
            "host": self.host,
            "check": self.check,
            "status": self.status,
            "message": self.message,
            "fix": self.fix,
        }
        return texts | {"measurements": [asdict(one) for one in self.measurements]}

    @classmethod
    def from_json(cls, found: Mapping[str, Any]) -> "Finding":
        """Records of earlier releases have no measurements."""
        measurements = tuple(Measurement(**one) for one in found.get("measurements", ()))
        return cls(**{**found, "measurements": measurements})


def ok(message: str, *, measurements: Iterable[Measurement] = ()) -> Finding:
    return Finding("pass", message, measurements=tuple(measurements))


def warn(message: str, fix: str, *, measurements: Iterable[Measurement] = ()) -> Finding:
    return Finding("warn", message, fix, measurements=tuple(measurements))


def fail(message: str, fix: str, *, measurements: Iterable[Measurement] = ()) -> Finding:
    return Finding("fail", message, fix, measurements=tuple(measurements))


def unknown(message: str, fix: str = "") -> Finding:
    """It could not be measured."""
    return Finding("unknown", message, fix)


def skip(message: str) -> Finding:
    """It does not apply."""
    return Finding("skip", message)


def untested(message: str, fix: str = "") -> Finding:
    """It applies, and was left out on purpose."""
    return Finding("skip", message, fix, is_gap=True)


def blocked(cause: Finding) -> Finding:
    """What it rests on has failed."""
    return Finding("skip", f"it rests on {cause.check} of {cause.host}", cause=cause)


def all_well(findings: Iterable[Finding], strict: bool) -> bool:
    faults = ("fail", "warn", "unknown") if strict else ("fail",)
    return not any(finding.status in faults for finding in findings)
