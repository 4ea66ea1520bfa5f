"""Deleting what gpufleet made in a prefix, and nothing else: old releases after a switch, or all of it."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Iterable, Iterator

from ..core import history, processes, records, trust, users
from ..core.common import HostError, say
from ..core.deleting import delete, is_beyond_a_mount
from ..core.disk import read_record, write_text
from ..core.fingerprint import RECORD
from ..core.layout import HEALTH, LEFT_OVER, PARTIAL, RELEASE, ROUTES, SHA256, TOOLS, Layout
from ..core.prefix import read_marker
from ..probe.model_files import MANIFEST
from . import service_user

_DIGEST = "[0-9a-f]{12}"
ARCHIVE = rf".+-{_DIGEST}\.mar"
STACK = rf".+-{_DIGEST}"
# The only secret of the releases that do not list theirs.
_FIRST_SECRET = "api_key"
LEFT_SHOWN = 12


def matching(folder: Path, pattern: str) -> list[Path]:
    """With the drafts that a killed step has left of them."""
    names = sorted(os.listdir(folder)) if folder.is_dir() else []
    return [folder / name for name in names if re.fullmatch(rf"{pattern}|\.({pattern})\.(new|\d+)", name)]


def _drop_if_empty(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def _delete_named(folder: Path, *names: str) -> None:
    for path in matching(folder, "|".join(map(re.escape, names))) if names else ():
        delete(path)
    _drop_if_empty(folder)


def _left_in(folder: Path) -> Iterator[Path]:
    """Each file or mount, and each folder that holds only such."""
    for path in sorted(set(folder.iterdir()) - {folder / LEFT_OVER}):
        inner = [] if not path.is_dir() or is_beyond_a_mount(path, folder) else list(path.iterdir())
        yield from _left_in(path) if len(inner) == 1 or any(one.is_dir() for one in inner) else [path]


def _say_left(folder: Path) -> None:
    left = list(map(str, _left_in(folder))) if folder.is_dir() else []
    if left:
        more = f", and {len(left) - LEFT_SHOWN} more" if left[LEFT_SHOWN:] else ""
        say(f"left, as mounted there or not made by gpufleet: {', '.join(left[:LEFT_SHOWN])}{more}")


def _secrets_of(layout: Layout, folder: Path) -> set[Path]:
    health = history.health_of(folder)
    return {
        layout.secret(name, key)
        for name, entry in history.services(layout, folder.name).items()
        for key in (
            *(health[name]["secrets"] if name in health else [_FIRST_SECRET]),
            *entry.get("made_secrets", []),
            *([ROUTES] if history.is_gateway(entry) else []),
        )
    }


def _delete_release(layout: Layout, folder: Path) -> None:
    release = history.release(layout, folder.name)
    if release is None:
        is_damaged = any(os.path.lexists(folder / name) for name in (RELEASE, HEALTH))
        delete(folder / "services", None if is_damaged else lambda path, _: not re.fullmatch(r"\..+\.new", path.name))
    for service in release["services"] if release else ():
        _delete_named(folder / "services" / service["name"], *service["files"])
    _drop_if_empty(folder / "services")
    _delete_named(folder, "run", "python", "stack", "tools", HEALTH, RELEASE)


def delete_stack(folder: Path) -> None:
    """What was written after its install is someone's own, but for Python's bytecode."""
    if (folder / LEFT_OVER).exists():
        return
    record = records.read(folder / RECORD, records.STACK)
    installed = (folder / RECORD).stat().st_mtime if record else None
    delete(folder / RECORD)
    delete(folder, lambda path, status: bool(installed and status.st_mtime > installed and path.suffix != ".pyc"))
    with suppress(OSError):  # all of it has gone
        (folder / LEFT_OVER).touch()


def _delete_unless_running(layout: Layout, ids: Iterable[str]) -> bool:
    """Delete those stacks, and return whether all have gone. One stays while supervisord or a user's job runs in it."""
    stacks = [layout.stacks / one for one in ids if (layout.stacks / one).exists()]
    running = {folder for program in processes.programs() for folder in program.parents} if stacks else set()
    idle = [stack for stack in stacks if stack.resolve() not in running]
    for stack in idle:
        say(f"deleting the stack {stack.name}")
        delete_stack(stack)
        _say_left(stack)
    return idle == stacks


def _older_tools(layout: Layout) -> list[str]:
    """List the tools stacks but the newest. One that only downloads models is in no release."""
    built = [folder / RECORD for folder in matching(layout.stacks, f"{TOOLS}-{_DIGEST}") if (folder / RECORD).exists()]
    return [record.parent.name for record in sorted(built, key=os.path.getmtime)[:-1]]


def prune(layout: Layout) -> None:
    """Delete the other releases, with the stacks, archives and secrets that only they used."""
    keep = history.kept(layout)
    releases = [history.release(layout, folder.name) for folder in keep]
    if not all(releases):
        raise HostError("a release that stays cannot be read, so what it needs is unknown")
    needed = json.dumps(releases)
    stacks = {one for release in releases if release for one in history.stacks_of(release)}
    secrets = {path for folder in keep for path in _secrets_of(layout, folder)}
    for folder in (folder for folder in matching(layout.releases, _DIGEST) if folder not in keep):
        release = history.release(layout, folder.name)
        for path in _secrets_of(layout, folder) - secrets:
            _delete_named(path.parent, path.name)
        if release and not _delete_unless_running(layout, sorted(set(history.stacks_of(release)) - stacks)):
            continue  # so that the next switch tries again
        for archive in matching(layout.archives, ARCHIVE):
            if archive.name in json.dumps(release) and archive.name not in needed:
                delete(archive)
        _delete_release(layout, folder)
        if release:
            _say_left(folder)
    _delete_unless_running(layout, sorted(set(_older_tools(layout)) - stacks))


def delete_model(revision: Path) -> None:
    """Only the files that its manifest lists."""
    with suppress(HostError, LookupError, TypeError, AttributeError):
        manifest = read_record(revision / MANIFEST) or {}
        folder = revision / manifest["model"].rpartition("/")[2]
        listed = {folder / name for name in manifest["files"]}
        delete(folder, lambda path, _: path not in listed)
        delete(revision / MANIFEST)
    if (revision / ".lock").exists():
        _delete_named(revision, PARTIAL, ".lock")
    _drop_if_empty(revision, revision.parent)


def _work_folders(layout: Layout, names: set[str], added: list[str]) -> list[Path]:
    """Those of services that left long ago are known by their owner, if gpufleet added that user."""
    uids = {user.uid for user in map(users.named, added) if user}
    return [path for path in layout.var.glob("*") if path.name in names or path.lstat().st_uid in uids]


def _delete_work(folder: Path) -> None:
    owner = folder.lstat().st_uid
    if not folder.is_symlink():
        delete(folder, lambda _, status: status.st_uid != owner)


def erase(layout: Layout, installed: list[str]) -> None:
    """`installed` has the services that it ran. It needs no free disk."""
    say(f"deleting gpufleet's files in {layout.prefix}")
    added = read_marker(layout)["created_users"]
    releases = matching(layout.releases, _DIGEST)
    names = {*installed, *(name for folder in releases for name in history.services(layout, folder.name))}
    work = _work_folders(layout, names, added)
    names |= {folder.name for folder in work}
    secrets = {path for folder in releases for path in _secrets_of(layout, folder)}

    def is_ours(folder: Path) -> bool:
        return folder.is_dir() and not is_beyond_a_mount(folder, layout.prefix)

    def inside(folder: Path, pattern: str) -> list[Path]:
        is_closed = folder == layout.incoming or not trust.other_writer(folder, ancestors=False)
        return matching(folder, pattern) if is_closed and is_ours(folder) else []

    for path in [
        *inside(layout.files, SHA256),
        *inside(layout.incoming, SHA256),
        *inside(layout.wheels, STACK),
        *inside(layout.cache, layout.scratch.name),
        *inside(layout.archives, ARCHIVE),
        *inside(layout.supervisor, r"supervisord\.(conf|pid|log(\.\d)?)|supervisor\.sock"),
        *(path for name in names for path in inside(layout.logs, rf"{re.escape(name)}\.log(\.\d)?")),
        *(path for name in names for path in inside(layout.state, rf"{re.escape(name)}\.(json|draining)")),
    ]:
        delete(path)
    for path in secrets | {layout.secret(name, _FIRST_SECRET) for name in names}:
        _delete_named(path.parent, path.name)  # even beyond a mount: a key must not outlive its service
    for folder in filter(is_ours, work):
        _delete_work(folder)
    for folder in filter(is_ours, matching(layout.stacks, STACK)):
        delete_stack(folder)
    for folder in filter(is_ours, list(layout.prefix.glob("models/*/*"))):
        if not trust.other_writer(folder, ancestors=os.geteuid() == 0):
            delete_model(folder)
    for folder in filter(is_ours, releases):
        _delete_release(layout, folder)
    service_user.release(layout, added)
    _forget(layout)


def _forget(layout: Layout) -> None:
    """The records go last, so that a removal that was cut short can be run again."""
    for path in [*layout.spares, *matching(layout.prefix, layout.current.name)]:
        delete(path)
    own = [
        layout.rotation,
        layout.follower,
        layout.routing_lock,
        layout.withdrawals,
        layout.changes,
        *layout.host_records(),
    ]
    _delete_named(layout.history.parent, *(path.name for path in own))
    _drop_if_empty(layout.files, layout.incoming, layout.wheels, layout.supervisor / "programs", *layout.owned())
    _delete_named(layout.prefix, layout.flock.name, layout.marker.name)
    _say_left(layout.prefix)
    if any(map(os.path.lexists, layout.owned())):
        with suppress(OSError):  # without it, a later deploy would not take the prefix back
            write_text(layout.marker, records.MARKER.text({"created_users": [], "removed": True}))
