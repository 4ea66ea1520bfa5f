"""The record beside a downloaded model: its commit, and each file's size and checksum."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from . import history, trust
from .common import HostError
from .disk import FORMAT, Damaged
from .layout import SHA256, Layout

if TYPE_CHECKING:
    from ..protocol.stacks import Manifest

MANIFEST = "gpufleet-model.json"
LIMIT = 16 << 20


def is_commit(revision: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision))


def is_sound(name: str, sha256: str) -> bool:
    """Both a file's name and its checksum become paths."""
    return is_inside(name) and bool(re.fullmatch(SHA256, sha256))


def is_inside(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts and bool(Path(name).parts)


def _is_whole(manifest: Any) -> bool:
    return isinstance(manifest["commit"], str) and all(
        is_inside(name) and isinstance(entry["size"], int) and isinstance(entry["sha256"], str)
        for name, entry in manifest["files"].items()
    )


def read(home: Path) -> Manifest | None:
    """Read a model's manifest. `home` is the folder above the model's. Others may be able to write there."""
    path = home / MANIFEST
    try:
        manifest = json.loads(trust.read(path, LIMIT))
        if manifest["format"] > FORMAT:
            raise HostError(f"{path} has format {manifest['format']}, from a newer gpufleet", "Upgrade gpufleet.")
        if _is_whole(manifest):
            return cast("Manifest", manifest)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    raise Damaged(path)


def recorded_commit(layout: Layout, model: str, revision: str) -> str | None:
    """The commit that this host has, or had: its releases remember it when the model's folder is gone."""
    home = layout.model(model, revision).parent
    with suppress(Damaged):
        manifest = read(home)
        if manifest:
            return str(manifest["commit"])
    for release in history.kept(layout):
        for service in history.health_of(release).values():
            commit = service.get("commits", {}).get(f"{model}@{revision}")
            if commit:
                return str(commit)
    legible = re.search(r'"commit": "([0-9a-f]{40})"', trust.text(home / MANIFEST))
    return legible[1] if legible else None
