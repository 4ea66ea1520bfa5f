"""Whether gpufleet's records on a host are sound, and whose they are."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator

from ..core import history, processes, records, systemd
from ..core.common import HostError
from ..core.disk import Damaged, digest_of
from ..core.fingerprint import RECORD
from ..core.layout import HEALTH, RELEASE, Layout
from ..core.prefix import distrust, is_installed
from ..core.records import Kind

if TYPE_CHECKING:
    from ..protocol import readings


def _records(layout: Layout) -> Iterator[tuple[str, Path, Kind[Any]]]:
    yield "marker", layout.marker, records.MARKER
    yield "owner", layout.owner, records.OWNER
    yield "history", layout.history, records.HISTORY
    yield "firewall", layout.firewall, records.FIREWALL
    yield "acceptance", layout.acceptance, records.ACCEPTANCE
    yield "replicas", layout.placements, records.PLACEMENTS
    yield "withdrawals", layout.withdrawals, records.WITHDRAWALS
    yield "lease", layout.lease, records.LEASE
    current = layout.current.resolve().name
    listed: set[Path] = set()
    for folder in history.kept(layout):
        which = "release" if folder.name == current else "previous release"
        yield which, folder / RELEASE, records.RELEASE
        yield which, folder / HEALTH, records.HEALTH
        release = history.release(layout, folder.name)
        stacks = [layout.stacks / one for one in history.stacks_of(release)] if release else [folder / "stack"]
        for stack in (stack for stack in map(Path.resolve, stacks) if stack not in listed):
            listed.add(stack)  # the current release comes first, and a deploy builds its stacks anew
            yield "stack" if folder.name == current else which, stack / RECORD, records.STACK
    for service in history.services(layout):
        yield "start", layout.started(service), records.STARTED


def faults(layout: Layout) -> Iterator[readings.RecordFault]:
    for part, path, kind in _records(layout):
        try:
            # Of the others, a host may well have none.
            if records.read_strictly(path, kind) is None and (part == "marker" or path.name == RELEASE):
                yield {"part": part, "path": str(path), "message": f"{path} is missing"}
        except Damaged as damage:
            yield {"part": part, "path": str(path), "message": damage.message}


def _machine() -> str:
    """Containers share their machine's boot, and clones of an image its machine-id."""
    spaces = [os.readlink(link) for link in ("/proc/self/ns/pid", "/proc/self/ns/net") if os.path.islink(link)]
    return digest_of([processes.boot_id(), os.uname().nodename, *spaces])


def examine(layout: Layout) -> readings.HostState:
    """`refusal` is why the prefix may not be used at all. `units` has the services of other prefixes."""
    found: readings.HostState = {"machine": _machine(), "units": systemd.of_other_prefixes(layout)}
    refusal = distrust(layout)
    try:
        if not refusal and is_installed(layout):
            found["faults"] = list(faults(layout))
            found["owner"] = records.read(layout.owner, records.OWNER)
    except HostError as newer:
        refusal = newer
    return {**found, "refusal": (refusal.message, refusal.fix)} if refusal else found
