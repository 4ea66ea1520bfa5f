"""Hosts as they are typed for ssh, pdsh or Ansible."""

import ipaddress
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from gpufleet.errors import UsageError
from gpufleet.fleet.host import LOCAL

MOST_HOSTS = 2000
FORMS = "Give [USER@]HOST[:PORT], ssh://USER@HOST:PORT, @local, or a range such as 'gpu-[01-04,07]'."
_DESTINATION = re.compile(
    r"(?:ssh://)?(?:(\w[\w.@$\\-]*)@)?(?:(\w[\w.-]*|\[[\w:.%]+\])(?::([0-9]{1,5}))?|([\w:.%]+))/?"
)


def _is_ipv6(text: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.IPv6Address(text))
    return False


def _numbers(spans: str, word: str) -> Iterator[str]:
    for span in spans.split(","):
        ends = re.fullmatch(r"([0-9]{1,9})(?:[-:]([0-9]{1,9}))?", span)
        if ends is None or int(ends[2] or ends[1]) < int(ends[1]):
            raise UsageError(f"{word!r} has no range in [{spans}]\n  fix: Write it as [1-4], [01:16] or [1,3,5-8].")
        yield from (str(number).zfill(len(ends[1])) for number in range(int(ends[1]), int(ends[2] or ends[1]) + 1))


def _expanded(word: str) -> Iterator[str]:
    found = re.search(r"\[([^\]]*)\]", word)
    if found is None or _is_ipv6(found[1]):
        yield word
        return
    for number in _numbers(found[1], word):
        yield from _expanded(word[: found.start()] + number + word[found.end() :])


def expand(words: list[str]) -> list[str]:
    """Each may be a list with commas, and have ranges."""
    if long := next((word for word in words if word.count("[") > 100), None):
        raise UsageError(f"{long[:40]!r}... has too many ranges\n  fix: {FORMS}")
    parts = (part.strip() for word in words for part in re.split(r",(?![^\[]*\])", word))
    names = list(islice((name for part in parts if part for name in _expanded(part)), MOST_HOSTS + 1))
    if not names or names[MOST_HOSTS:]:
        problem = f"those are more than {MOST_HOSTS} hosts" if names else "that names no host"
        raise UsageError(f"{problem}\n  fix: {'Survey fewer at a time.' if names else FORMS}")
    return list(dict.fromkeys(names))


def ssh_data(name: str) -> dict[str, Any]:
    """The inventory's keys for what `ssh` would make of that name. ssh_config decides the rest."""
    if name == LOCAL:
        return {}
    parts = _DESTINATION.fullmatch(name)
    address = (parts[2] or parts[4]).strip("[]") if parts else ""
    is_literal = parts and (parts[4] or parts[2].startswith("["))
    if not parts or (is_literal and not _is_ipv6(address)) or not 0 < int(parts[3] or 22) < 65536:
        raise UsageError(f"{name!r} is no host\n  fix: {FORMS}")
    data = {"ssh_hostname": address, "ssh_user": parts[1], "ssh_port": parts[3] and int(parts[3])}
    return {key: value for key, value in data.items() if value}
