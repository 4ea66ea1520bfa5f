"""An inventory of the hosts that a survey saw."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from gpufleet.survey.hosts import Survey, Surveyed, fit_of
from gpufleet.survey.servers import servers_of
from gpufleet.text import printable
from gpufleet.transport.ssh_options import fit_to_show

HEADER = '''"""The hosts that `gpufleet survey` saw. With "managed": False, gpufleet only looks at a host."""'''


def _python(found: Surveyed) -> str | None:
    """The environment that matters most: one that holds a GPU, then one in use, then one that suits."""
    held = {one.pid for gpu in found.snapshot.driver.gpus for one in gpu.processes or []}
    ranks = {
        one.python: (bool(held & set(one.pids)), bool(one.pids), bool(fit_of(one.torch, found.snapshot.driver).suits))
        for one in found.environments
        if one.torch and not one.in_container
    }
    return max(ranks, key=ranks.__getitem__, default=None)


def _seen(found: Surveyed) -> tuple[dict[str, Any], list[str]]:
    """Its keys, and notes for the reader."""
    snapshot = found.snapshot
    kinds = Counter(gpu.name or "a GPU that does not answer" for gpu in snapshot.driver.gpus)
    has_gpus = kinds or snapshot.nvidia.gpus_on_bus or snapshot.driver.fault != "no library"
    keys = ({} if has_gpus else {"device": "cpu"}) | ({"python": python} if (python := _python(found)) else {})
    facts = [found.os, *(f"{count} x {name}" for name, count in kinds.items())]
    facts += [snapshot.driver.error or f"driver {snapshot.driver.version}"] if has_gpus else []
    servers = [f"{one.engine} listens on port {one.port}: {one.model or '?'}" for one in servers_of(snapshot)]
    return keys, [", ".join(facts), *servers]


def inventory_lines(survey: Survey, data: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    """`data` has the keys by which each host was reached. One that did not answer is there as a comment."""
    yield from (HEADER, "", "hosts = [")
    addresses = Counter(one.get("ssh_hostname") for one in data.values())
    for name, whole in data.items():
        given, left_out = fit_to_show(whole)
        keys, notes = _seen(survey.hosts[name]) if name in survey.hosts else ({}, [survey.failures[name].message])
        entry, address = {**given, "managed": False, **keys}, given.get("ssh_hostname")
        is_bare = address and address in name and addresses[address] == 1
        line = f"({entry.pop('ssh_hostname') if is_bare else name!a}, {entry!a}),"
        yield from (f"    # {' '.join(printable(note).split())}" for note in notes + left_out)
        yield f"    {line}" if name in survey.hosts else f"    # {line}"
    yield "]"
