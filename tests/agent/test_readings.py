"""What the agent says that it reads, against what the control side takes."""

import json
from collections.abc import Callable
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

import pytest
from pydantic import BaseModel

from gpufleet.agent.core import records
from gpufleet.agent.core.common import HostError
from gpufleet.agent.core.layout import Layout
from gpufleet.agent.probe import snapshot as probe
from gpufleet.agent.protocol import driver, readings
from gpufleet.snapshot.hardware import Remap
from gpufleet.snapshot.host import Snapshot
from gpufleet.snapshot.reading import Reading
from gpufleet.snapshot.system import System
from gpufleet.transport.reply import parse_snapshot
from gpufleet.transport.snapshots import probe_arguments
from tests.fakes import bare, fleet_of
from tests.fakes import driver as fake_driver
from tests.support import header

READ_APART = {readings.Snapshot: readings.Parts, readings.Gpu: readings.GpuQueries}
# The control side fills these in.
NOT_READ = {"HostState.claim", "HostState.is_unclaimed", "Clock.ahead"}
# Those that hosts store, and that may therefore have further keys.
STORED = {
    *("Acceptance", "Build", "DriverRecord", "Firewall", "History", "HostToolkit", "Owner"),
    *("Release", "ReleasedService", "MemoryLimit", "Placement", "Rate", "Replica", "Withdrawal"),
}


def keys_of(reading):
    apart = get_type_hints(READ_APART[reading]) if reading in READ_APART else {}
    assert all(get_origin(reader) is Callable for reader in apart.values())
    return get_type_hints(reading) | {key: get_args(reader)[1] for key, reader in apart.items()}


def choices(kind):
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def differences(sent, taken, place):
    """Where a value of the type `sent` would not be one of `taken`."""
    if sent is Any or taken is Any:
        return
    for one in choices(sent):
        wanted = [other for other in choices(taken) if (other is NoneType) == (one is NoneType)]
        if not wanted:
            yield f"{place} may be None"
        elif is_typeddict(one) and isinstance(wanted[0], type) and issubclass(wanted[0], BaseModel):
            yield from model_differences(one, wanted[0])
        elif get_origin(one) is Literal:
            yield from [f"{place} has other words"] * (set(get_args(one)) != set(get_args(wanted[0])))
        elif get_origin(one) in (list, dict, tuple) and get_origin(one) is get_origin(wanted[0]):
            for inner, other in zip(get_args(one), get_args(wanted[0]), strict=True):
                yield from differences(inner, other, place)
        elif one not in wanted and (get_origin(one), get_origin(wanted[0])) != (list, tuple):  # JSON has no tuples
            yield f"{place} is {one}, not {taken}"


def model_differences(reading, model):
    name, keys = model.__name__, keys_of(reading)
    fields = {
        next((one for one in getattr(field.validation_alias, "choices", ()) if one in keys), key): field
        for key, field in model.model_fields.items()
        if f"{name}.{key}" not in NOT_READ
    }
    if issubclass(model, Reading) == (name in STORED):
        yield f"{name} must be {'Stored' if name in STORED else 'a Reading'}"
    yield from (f"{name}.{key} is not taken" for key in keys.keys() - fields.keys() if name not in STORED)
    for key, field in fields.items():
        if key not in keys:
            yield f"{name}.{key} is never read"
        elif field.is_required() and key not in reading.__required_keys__:
            yield f"{name}.{key} may be missing"
        else:
            # The answer None to a query is left out.
            answers = reading is readings.Gpu and key in readings.GpuQueries.__annotations__
            yield from differences(keys[key], field.annotation | None if answers else field.annotation, f"{name}.{key}")


@pytest.mark.parametrize(("reading", "model"), [(readings.Snapshot, Snapshot), (driver.System, System)])
def test_both_sides_have_the_same_keys_and_types(reading, model):
    assert sorted(set(model_differences(reading, model))) == []


def test_a_drift_is_seen():
    class Drifted(readings.TypedDict):
        pending: int | None
        faild: bool

    assert sorted(model_differences(Drifted, Remap)) == [
        "Remap.faild is not taken",
        "Remap.failed is never read",
        "Remap.pending is <class 'int'>, not <class 'bool'>",
        "Remap.pending may be None",
    ]


@pytest.mark.parametrize("place", ["xid", "driver.gpus.0.ecc_error", "nvidia.cards_on_bus", "resources.memory.free"])
def test_an_unknown_key_fails_the_host_and_is_named(place):
    found = inner = bare(driver=fake_driver()).model_dump()
    assert parse_snapshot(found).errors == {}
    *path, key = place.split(".")
    for step in path:
        inner = inner[int(step) if step.isdigit() else step]
    inner[key] = 5
    with pytest.raises(HostError, match=f"does not know: {place}\n"):
        parse_snapshot(found)


def test_further_keys_in_a_hosts_records_and_models_are_no_error(tmp_path):
    layout, model, further = Layout(str(tmp_path / "prefix"), "nobody"), tmp_path / "model", {"later": {"key": 1}}
    stored = {
        layout.marker: (records.MARKER, {"created_users": []}),
        layout.owner: (records.OWNER, {"entry": "h", "workspace": [], "origins": [], "inventories": []}),
        layout.history: (records.HISTORY, {"good": None, "previous": None, "deploy": "then"}),
        layout.acceptance: (records.ACCEPTANCE, {"state": "refused"}),
    }
    for path, (kind, record) in stored.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(kind.text(record | further))
    model.mkdir()
    (model / "config.json").write_text(json.dumps({"model_type": "llama", "error": 1, **further}))
    (model / "model.safetensors").write_bytes(header(later=("F16", 2, 4)) + bytes(4))
    mii = {"kind": "mii", "name": "m", "model": str(model)}
    fleet = fleet_of({"h": {"prefix": str(layout.prefix), "user": Path.home().owner(), "serve": [mii]}})

    reply = probe.snapshot(**probe_arguments(fleet, fleet.hosts["h"]), deep=False, timeout=30)
    found = parse_snapshot(json.loads(json.dumps(reply)))
    assert (found.state.owner.entry, found.history.deploy, found.acceptance.state) == ("h", "then", "refused")
    assert found.models[str(model)].size.parameters == 2
