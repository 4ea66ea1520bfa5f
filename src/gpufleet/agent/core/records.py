"""gpufleet's records on a host: the version and the shape of each kind.

A damaged record reads as a missing one, so that it stops nothing. `state` reports it, and fixes it.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Mapping, TypeVar, cast

from .common import Json
from .disk import Damaged, read_record

if TYPE_CHECKING:
    from ..protocol.readings import Acceptance, FirewallRecord, LeaseRecord, Owner, Placements
    from ..protocol.releases import (
        Change,
        FailureRecord,
        HealthRecord,
        History,
        Release,
        Rotation,
        RoutingTable,
        Started,
        Withdrawals,
    )
    from ..protocol.stacks import Marker, StackRecord

T = TypeVar("T", bound=Mapping[str, Any])

_NAME = (str, type(None))
_NUMBER = (int, float)
_TRIAL = {"action": str, "arguments": dict, "timeout": _NUMBER}


class Kind(Generic[T]):
    """`shape` is a type, a list of one shape, or a dict of the keys that it must have, where "*" is every key."""

    def __init__(self, format: int, shape: Json) -> None:
        self.format, self.shape = format, shape

    def text(self, record: T, format: int | None = None) -> str:
        """An earlier `format` is for a record that needs no more, and that earlier releases can then read."""
        return json.dumps({**record, "format": format or self.format}, indent=1) + "\n"


_SERVICE = {
    **dict.fromkeys(("name", "manager", "digest", "definition"), str),
    "files": {"*": str},
    "env": {"*": str},
    "gpus": [str],
    "allotted_ports": {"*": [int]},
}
MARKER: Kind[Marker] = Kind(1, {"created_users": [str]})
OWNER: Kind[Owner] = Kind(1, {"entry": str, "workspace": [str], "origins": [str], "inventories": [str]})
HISTORY: Kind[History] = Kind(1, {"good": _NAME, "previous": _NAME, "deploy": _NAME})
RELEASE: Kind[Release] = Kind(2, {"id": str, "stack": _NAME, "addresses": {"*": str}, "services": [_SERVICE]})
HEALTH: Kind[HealthRecord] = Kind(
    1, {"services": {"*": {"ready": {"*": _TRIAL}, "start_timeout": _NUMBER, "secrets": [str]}}}
)
STACK: Kind[StackRecord] = Kind(
    1,
    {
        **dict.fromkeys(("id", "name", "lock_digest", "python"), str),
        "build": {"accelerator": str, "ops": [str], "architectures": [str]},
        "packages": {"*": {"version": str, "listing": str, "overwritten": [str]}},
        "imports": [str],
        "taken": _NUMBER,
        "entries": [str],
        "tools": {"*": int},
    },
)
STARTED: Kind[Started] = Kind(1, {"digest": str, "time": _NUMBER})
FIREWALL: Kind[FirewallRecord] = Kind(1, {"ports": [int], "peers": {"*": str}, "further": [str], "loaded": _NAME})
ACCEPTANCE: Kind[Acceptance] = Kind(1, {"state": str})
PLACEMENTS: Kind[Placements] = Kind(
    1, {"entries": {"*": {"generation": int, "replicas": [{"name": str, "hosts": [str]}]}}}
)
_ENDPOINT = {"models": [str], "bind": str, "port": int, "health_page": str, "secret": str}
ROTATION: Kind[Rotation] = Kind(
    1, {"epoch": str, "serial": int, "replicas": {"*": {"endpoint": _ENDPOINT, "serving": bool}}}
)
ROUTES: Kind[RoutingTable] = Kind(
    1, {"complete": bool, "hosts": {"*": {"epoch": str, "serial": int, "replicas": list}}}
)
WITHDRAWALS: Kind[Withdrawals] = Kind(1, {"services": {"*": {"reason": str, "gpus": [str], "time": _NUMBER}}})
CHANGE: Kind[Change] = Kind(
    1,
    {
        **dict.fromkeys(("id", "who", "command", "what", "result"), str),
        "time": _NUMBER,
        "details": [str],
        "error": _NAME,
    },
)
FAILURE: Kind[FailureRecord] = Kind(1, {"logs": {"*": str}})
LEASE: Kind[LeaseRecord] = Kind(
    1, {**dict.fromkeys(("token", "who", "since", "boot"), str), "session": object, "renewed": _NUMBER}
)


def fits(value: Any, shape: Any) -> bool:
    if isinstance(shape, list):
        return isinstance(value, list) and all(fits(item, shape[0]) for item in value)
    if not isinstance(shape, dict) or not isinstance(value, dict):
        return not isinstance(shape, dict) and isinstance(value, shape)
    if "*" in shape:
        return all(fits(item, shape["*"]) for item in value.values())
    return all(key in value and fits(value[key], part) for key, part in shape.items())


def read_strictly(path: Path, kind: Kind[T]) -> T | None:
    record = read_record(path, kind.format)
    if record is not None and not fits(record, kind.shape):
        raise Damaged(path)
    return cast("T | None", record)


def read(path: Path, kind: Kind[T]) -> T | None:
    """One from a newer gpufleet is still an error: it is not ours to pass over."""
    try:
        return read_strictly(path, kind)
    except Damaged:
        return None
