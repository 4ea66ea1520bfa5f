"""Making a prefix ours, and holding it for a change."""

from __future__ import annotations

import os
import stat
from contextlib import contextmanager
from typing import TYPE_CHECKING, Iterator

from ..core import audit, records
from ..core.common import HostError, say, wait_until
from ..core.disk import delete, write_text
from ..core.drafts import FULL
from ..core.layout import Layout
from ..core.lease import flocked, grant
from ..core.prefix import distrust, is_installed, read_marker, unreadable
from ..core.processes import kill_marked
from . import service_user

if TYPE_CHECKING:
    from ..protocol.readings import Acceptance, Owner, Placement


def _claim(layout: Layout) -> None:
    refusal = distrust(layout)
    if not refusal and not os.path.lexists(layout.prefix):
        layout.prefix.mkdir(parents=True)
        refusal = distrust(layout)  # in a folder such as /tmp, another user may have been quicker
    if refusal:
        raise refusal
    if is_installed(layout):
        return
    for path in [] if layout.marker.exists() else layout.owned():
        if os.path.lexists(path):
            raise HostError(f"{path} exists, and gpufleet did not make it", "Choose an empty folder as `prefix`.")
    write_text(layout.marker, records.MARKER.text({"created_users": []}))


def reserve(layout: Layout, claim: Owner | None = None) -> None:
    """Keep other commands out until the caller gives the lease up, or dies. `claim` says whose prefix it is now."""
    _claim(layout)
    with flocked(layout):
        try:
            grant(layout)
            if claim:
                write_text(layout.owner, records.OWNER.text(claim))
        except OSError as error:
            if error.errno not in FULL:
                raise
            say("the disk is full, so other commands are kept out only while each step runs")


def record_acceptance(layout: Layout, record: Acceptance) -> None:
    with flocked(layout), audit.recorded(layout, f"record its onboarding as {record['state']}"):
        write_text(layout.acceptance, records.ACCEPTANCE.text(record))


def record_placements(layout: Layout, entries: dict[str, Placement]) -> None:
    with flocked(layout):
        if entries:
            write_text(layout.placements, records.PLACEMENTS.text({"entries": entries}))
        else:
            delete(layout.placements)


def _clear_scratch(layout: Layout) -> None:
    """An installer outlives a step that was killed or has failed, and would write into the next one's files."""
    wait_until(
        lambda: not kill_marked("TMPDIR", layout.scratch, os.geteuid()), "the programs of an earlier step did not end"
    )
    delete(layout.scratch)


@contextmanager
def holding(layout: Layout) -> Iterator[None]:
    """Hold the prefix for one change, with its user there."""
    _claim(layout)
    with flocked(layout):
        service_user.provide(layout, read_marker(layout))
        if unreadable(layout.user, [layout.prefix], os.X_OK):
            raise HostError(
                f"the services' user, {layout.user}, may not enter {layout.prefix}",
                "Choose a `prefix` outside private folders, or another `user`.",
            )
        yield


def add_user(layout: Layout) -> None:
    """For a trial that runs as the services' user, where no earlier step had anything to change."""
    with holding(layout):
        pass


@contextmanager
def changing(layout: Layout) -> Iterator[None]:
    """As `holding`, with an empty scratch folder."""
    with holding(layout):
        _clear_scratch(layout)
        for folder in (layout.stacks, layout.scratch):
            folder.mkdir(parents=True, exist_ok=True)
            # conda's files may be written by their group, so they must not inherit another from above.
            folder.chmod(folder.stat().st_mode & ~stat.S_ISGID & 0o7777)
        try:
            yield
        finally:
            _clear_scratch(layout)
