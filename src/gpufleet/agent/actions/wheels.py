"""Built wheels, which one host hands to others through the control machine."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ..core.disk import delete, digest_of, link_or_copy, sha256_file
from ..core.layout import Layout
from .claim import changing
from .store import path_in

if TYPE_CHECKING:
    from ..protocol.stacks import Build, StoredFile


def key(package: str, lock_digest: str, build: Build | None) -> str:
    """Name a wheel. Hosts on which the name is the same can use each other's."""
    return f"{package}-{digest_of([lock_digest, build or {}])}"


def describe(layout: Layout, name: str) -> StoredFile | None:
    for path in (layout.wheels / name).glob("*.whl"):
        return {"file": path.name, "sha256": sha256_file(path), "size": path.stat().st_size}
    return None


def adopt(layout: Layout, name: str, file: StoredFile) -> None:
    """Take an uploaded wheel as if it had been built here."""
    with changing(layout):
        link_or_copy(path_in(layout.files, file), layout.scratch / name / file["file"])
        layout.wheels.mkdir(exist_ok=True)
        delete(layout.wheels / name)
        os.replace(layout.scratch / name, layout.wheels / name)
        delete(path_in(layout.files, file).parent)
