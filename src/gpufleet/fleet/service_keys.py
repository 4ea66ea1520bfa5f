"""Where a host's data declares services: under `serve`, or under a key of their kind."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gpufleet.errors import suggest
from gpufleet.services import KINDS
from gpufleet.services.base import Service
from gpufleet.settings import Invalid

SERVE = "serve"
BY_KEY = {kind.inventory_key: kind for kind in KINDS if kind.inventory_key}


@dataclass(frozen=True)
class Entry:
    place: str
    """Such as "serve[0]" or "fastchat_api"."""
    kind: type[Service]
    settings: object


def kinds_by_name() -> dict[str, type[Service]]:
    return {kind.kind: kind for kind in KINDS}


def own_keys_fix(key: str) -> str:
    return f'If {key} is your own, add "own_keys": ["{key}"].'


def names_a_kind(entry: object) -> bool:
    return isinstance(entry, dict) and str(entry.get("kind")) in {*kinds_by_name(), *BY_KEY}


def is_service_list(value: object) -> bool:
    """Whether a `serve` with this value is gpufleet's.

    One entry of a known kind is enough, so that a slip in another is an error and does not disown the whole list.
    """
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(entry, dict) and "kind" in entry for entry in value) or any(map(names_a_kind, value))


def is_unparsed_service_list(value: object) -> bool:
    """Ansible's INI files and pyinfra's --data leave as text what they cannot parse."""
    return isinstance(value, str) and re.match(r"""\[ *\{(.*\W)?kind['"]? *:""", value, re.DOTALL) is not None


def uses_serve(data: Mapping[str, Any], own_keys: Collection[str]) -> bool:
    return SERVE not in own_keys and is_service_list(data.get(SERVE))


def _under_own_key(key: str, kind: type[Service], value: object) -> Iterator[Entry | Invalid]:
    if kind.several and isinstance(value, list | tuple):
        yield from (Entry(f"{key}[{index}]", kind, entry) for index, entry in enumerate(value))
    elif not kind.several and isinstance(value, dict):
        yield Entry(key, kind, value)
    elif value is not None:
        shape = 'a list of dicts: [{"name": ...}]' if kind.several else "one dict; {} takes the defaults"
        yield Invalid(f"{type(value).__name__} is not allowed here", f"Give {shape}.", key)


def _under_serve(place: str, entry: object) -> Entry | Invalid:
    if not isinstance(entry, dict):
        return Invalid(f"{type(entry).__name__} is not allowed here", 'Give a dict: {"kind": ...}.', place)
    kind, kinds = entry.get("kind"), kinds_by_name()
    if isinstance(kind, str) and kind in kinds:
        return Entry(place, kinds[kind], {key: value for key, value in entry.items() if key != "kind"})
    if isinstance(kind, str):
        message, fix = f"unknown kind {kind!r}", suggest(kind, kinds)
    else:
        message = f"{type(kind).__name__} is not allowed here" if "kind" in entry else "the entry has no kind"
        fix = suggest("", kinds)
    return Invalid(message, f"{fix} {own_keys_fix(SERVE)}", f"{place}.kind")


def service_entries(data: Mapping[str, Any], own_keys: Collection[str]) -> Iterator[Entry | Invalid]:
    """Yield what is wrong, and then the host's services in the order in which they start."""
    found = [one for key, kind in BY_KEY.items() for one in _under_own_key(key, kind, data.get(key))]
    if uses_serve(data, own_keys):
        found += [_under_serve(f"{SERVE}[{index}]", entry) for index, entry in enumerate(data[SERVE])]
    yield from (one for one in found if isinstance(one, Invalid))
    for kind in KINDS:
        entries = [one for one in found if isinstance(one, Entry) and one.kind is kind]
        yield from entries if kind.several else entries[:1]
        for further in [] if kind.several else entries[1:]:
            message = f"the host has a {kind.kind} already, in {entries[0].place}"
            yield Invalid(message, "Keep one of the two: a host runs only one of this kind.", further.place)
