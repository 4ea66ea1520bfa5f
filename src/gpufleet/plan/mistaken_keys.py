"""Keys of the user's own whose values look like services: `fastchat_model_workers` for `fastchat_workers`."""

import re
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from typing import Any

from gpufleet.errors import PlanProblem
from gpufleet.fleet.host import FleetHost, HostSettings
from gpufleet.fleet.service_keys import (
    BY_KEY,
    SERVE,
    is_unparsed_service_list,
    kinds_by_name,
    names_a_kind,
    own_keys_fix,
    uses_serve,
)


def _unknown_keys(host: FleetHost) -> Iterator[tuple[str, Any]]:
    own = host.settings.own_keys
    known = {*BY_KEY, *HostSettings.model_fields, *[SERVE] * uses_serve(host.data, own)}
    # In an Ansible inventory, gpufleet_KEY has been copied to KEY.
    known |= {f"gpufleet_{key}" for key in known if key in host.data}
    for key, value in host.data.items():
        if key not in known and key not in own and not str(key).startswith(("_", "ssh_")):
            yield str(key), value


def _names_a_model(entry: dict[str, Any]) -> bool:
    """Hardware has models too: {"model": "A100"}."""
    is_named = entry.keys() & {"name", "kind"} and entry.keys() & {"model", "models"}
    return bool(is_named or re.fullmatch(r"[\w.-]*(/[\w.-]+)+", str(entry.get("model"))))


def _mentions_a_kind(value: object) -> bool:
    """Anywhere in it, as in ["fastchat_api"], {"fastchat_api": {}} or [{"type": "fastchat_api"}]."""
    return not {*kinds_by_name(), *BY_KEY}.isdisjoint(re.findall(r"\w+", str(value)))


def _meant(key: str, entries: list[dict[str, Any]]) -> str | None:
    """The key that it most likely stands for, if its value looks like services."""
    has_model = any(map(_names_a_model, entries))
    has_kind = any("kind" in entry for entry in entries)
    if any(map(names_a_kind, entries)) or (has_kind and (has_model or get_close_matches(key, [SERVE]))):
        return SERVE
    used = {word for entry in entries for word in entry.keys() & {"model", "models"}}
    suited = [name for name, kind in BY_KEY.items() if used <= kind.model_fields.keys()]
    # With no model to go by, "server" must not be taken for "torchserve".
    near = get_close_matches(key, suited, n=1, cutoff=0.6 if has_model else 0.65) if key != SERVE else []
    if near or not has_model:
        return next(iter(near), None)
    return suited[0] if len(suited) == 1 and key != SERVE else SERVE


def _fix(key: str, meant: str) -> str:
    if meant != SERVE:
        return f"Did you mean {meant!r}?"
    shape = f'a list of dicts, each with a "kind": {", ".join(kinds_by_name())}'
    return f"Make it {shape}." if key == SERVE else f"Did you mean {SERVE!r}? It takes {shape}."


def _names(entries: list[dict[str, Any]], meant: str) -> set[str]:
    """Those that the services would have."""
    kinds = [BY_KEY.get(meant) or kinds_by_name().get(str(entry.get("kind"))) for entry in entries]
    defaults = [kind and kind.model_fields["name"].default for kind in kinds]
    return {str(entry.get("name", default)) for entry, default in zip(entries, defaults, strict=True)}


def mistaken_keys(host: FleetHost, removals: Collection[str] = ()) -> Iterator[tuple[PlanProblem, bool]]:
    """Yield a warning of each, and whether it stops a deploy, as it does if a service that it names would be removed.

    A `serve` that is not read stops every removal, since it may have replaced one that was.
    """
    for key, value in _unknown_keys(host):
        entries = [one for one in (value if isinstance(value, list | tuple) else [value]) if isinstance(one, dict)]
        if key == SERVE and is_unparsed_service_list(value):
            fix, lost = "Give a list, not text. After --data, write it as JSON.", sorted(removals)
        elif key == SERVE and _mentions_a_kind(value):
            fix, lost = _fix(key, SERVE), sorted(removals)
        elif key == SERVE and removals and re.search(r"\{[{%]", str(value)):
            fix = "It holds a template that could not be rendered. Name it gpufleet_serve to see why."
            lost = sorted(removals)
        elif entries and (meant := _meant(key, entries)):
            fix = _fix(key, meant)
            lost = sorted(removals if key == SERVE else _names(entries, meant) & set(removals))
        else:
            continue
        why = "has not the shape that gpufleet reads" if key == SERVE else "is no key of gpufleet's"
        message = f"{key} looks like services, but {why}" + f", so {', '.join(lost)} would be removed" * bool(lost)
        yield PlanProblem("service.config", message, f"{fix} {own_keys_fix(key)}"), bool(lost)
