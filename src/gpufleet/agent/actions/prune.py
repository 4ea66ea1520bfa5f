"""Freeing the disk of what gpufleet made, and no kept release needs."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Iterator

from ..core import audit, history, processes, records, trust
from ..core.common import HostError, human_size
from ..core.deleting import delete, is_beyond_a_mount
from ..core.disk import text_or_empty
from ..core.fingerprint import RECORD
from ..core.layout import PARTIAL, SHA256, TOOLS, Layout
from ..core.lease import flocked
from ..core.model_manifest import MANIFEST
from ..core.prefix import distrust, is_installed
from . import removal, wheels
from .removal import ARCHIVE, STACK, matching

if TYPE_CHECKING:
    from ..protocol.stacks import Leftover, LeftoverKind

EXPORTS = "/var/lib/nfs/etab"


def _size(path: Path) -> int:
    """What deleting it frees: a file with a further name stays on the disk."""
    size = 0
    for file in [path, *(Path(folder, name) for folder, _, names in os.walk(path) for name in names)]:
        with suppress(OSError):
            status = file.lstat()
            size += status.st_blocks * 512 * (status.st_nlink == 1)
    return size


def _needed(layout: Layout, planned: list[str]) -> str:
    """A text that names all that stays."""
    kept = history.kept(layout)
    releases = [history.release(layout, folder.name) for folder in kept]
    if not all(releases) or (layout.history.exists() and not records.read(layout.history, records.HISTORY)):
        raise HostError(
            "the record of a release that stays cannot be read, so what it needs is unknown", "Run `invoke repair`."
        )
    stacks = {one for release in releases if release for one in history.stacks_of(release)}
    built = (records.read(layout.stacks / one / RECORD, records.STACK) for one in stacks)
    ops = [wheels.key("deepspeed", one["lock_digest"], one["build"]) for one in built if one]
    pinned = [
        str(layout.model(*label.split("@", 1)))
        for folder in kept
        for service in history.health_of(folder).values()
        for label in service.get("commits", {})
    ]
    return json.dumps([releases, ops, pinned, planned], ensure_ascii=False)


def _in_use() -> str:
    """A text with each file that a process runs, has open, has mapped or was given."""
    found = []
    for pid in (pid for pid in processes.pids() if pid != os.getpid()):
        found += [*processes.open_files(pid), *processes.command_of(pid)]
        with suppress(OSError):
            found += set(re.findall(r" (/.*)", Path(f"/proc/{pid}/maps").read_text(errors="replace")))
    return "".join(f"{one}\n" for one in set(found))


def _why_shared(layout: Layout, model: Path, elsewhere: list[str]) -> str | None:
    """No host can see who else reads a folder, so only the prefix's own counts as this host's alone."""
    exported = [line.split()[0] for line in text_or_empty(EXPORTS).splitlines() if line.strip()]
    if layout.prefix / "models" not in model.parents or is_beyond_a_mount(model, layout.prefix):
        return "other hosts may share that folder"
    real, folders = model.resolve(), [Path(os.path.realpath(folder)) for folder in [*exported, *elsewhere]]
    if any(folder in (real, *real.parents) or real in folder.parents for folder in folders):
        return "that folder is exported, or is another host's models_dir"
    return trust.other_writer(model, ancestors=False)


def _candidates(layout: Layout) -> Iterator[tuple[LeftoverKind, Path]]:
    def inside(folder: Path, pattern: str) -> list[Path]:
        is_ours = folder.is_dir() and not is_beyond_a_mount(folder, layout.prefix)
        return [path for path in matching(folder, pattern) if not path.is_symlink()] if is_ours else []

    yield from (("download", path) for folder in (layout.files, layout.incoming) for path in inside(folder, SHA256))
    yield from (("wheel", path) for path in inside(layout.wheels, STACK))
    yield from (("archive", path) for path in inside(layout.archives, ARCHIVE))
    for path in inside(layout.stacks, STACK):  # a switch deletes the older tools
        if (path / RECORD).exists() and not re.fullmatch(f"{TOOLS}-[0-9a-f]+", path.name):
            yield "stack", path
    for folder in dict.fromkeys([layout.prefix / "models", layout.models]):
        for path in sorted(folder.glob("*/*")):
            if os.path.isfile(path / MANIFEST) or (os.path.isfile(path / ".lock") and os.path.isdir(path / PARTIAL)):
                yield "model", path


def leftovers(layout: Layout, planned: list[str], elsewhere: list[str]) -> list[Leftover]:
    """`planned` names what the inventory asks for, and `elsewhere` has the other hosts' `models_dir`."""
    refusal = distrust(layout)
    if refusal:
        raise refusal
    if not is_installed(layout):
        return []
    needed, in_use = _needed(layout, planned), _in_use()
    found: list[Leftover] = []
    for kind, path in _candidates(layout):
        if kind != "download" and (f"{path}/" if kind == "model" else path.name) in needed:
            continue
        is_used = kind != "download" and any(f"{one}{end}" in in_use for one in (path, path.resolve()) for end in "/\n")
        stays = "a process uses it" if is_used else _why_shared(layout, path, elsewhere) if kind == "model" else None
        found.append({"kind": kind, "path": str(path), "bytes": _size(path), "stays": stays})
    return found


def free(layout: Layout, planned: list[str], elsewhere: list[str]) -> list[Leftover]:
    """Judge anew under the lock, and delete. Return what was judged."""
    with flocked(layout):
        found = leftovers(layout, planned, elsewhere)
        due = [one for one in found if not one["stays"]]
        named = [one["path"] for one in due if one["kind"] != "download"]
        with audit.recorded(layout, f"free {human_size(sum(one['bytes'] for one in due))} of disk", named):
            for one in due:
                path = Path(one["path"])
                if one["kind"] == "model":
                    removal.delete_model(path)
                elif one["kind"] == "stack":
                    removal.delete_stack(path)
                else:
                    delete(path)
                if os.path.lexists(path):
                    one["stays"] = "it holds files that gpufleet did not make, and only its own are gone"
    return found
