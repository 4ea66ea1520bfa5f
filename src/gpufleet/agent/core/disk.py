"""Checksums, atomic writes and versioned records."""

from __future__ import annotations

import hashlib
import json
import os
from itertools import islice
from pathlib import Path
from typing import Sequence

from .common import HostError, Json
from .deleting import delete as delete
from .drafts import Draft, sync_folder

FORMAT = 1


class Damaged(HostError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged", "Restore it, or delete it and make it again.")


def sha256_file(path: str | Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            digest.update(block)
    return digest.hexdigest()


def digest_of(value: object) -> str:
    """A short, stable name for any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def read_text(path: Path) -> str | None:
    """Of a file of ours or of the system's. Some belong to the services' user, so it is bounded all the same."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return b"".join(islice(iter(lambda: file.read(1 << 16) or b"", b""), 1024)).decode(errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return None


def text_or_empty(path: str | Path) -> str:
    """For files that a host may lack, or keep from this user."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def write_text(
    path: Path, text: str, mode: int = 0o644, owner: tuple[int, int] | None = None, spares: Sequence[Path] = ()
) -> None:
    Draft(path, spares, str(os.getpid())).write(text, mode, owner).commit()
    sync_folder(path.parent)


def read_record(path: Path, newest: int = FORMAT) -> Json | None:
    try:
        text = read_text(path)
        if text is None:
            return None
        record: Json = json.loads(text.lstrip("\ufeff"))
        newer = record["format"] > newest
    except (ValueError, KeyError, TypeError, RecursionError, IsADirectoryError):
        raise Damaged(path) from None
    if newer:
        raise HostError(f"{path} has format {record['format']}, from a newer gpufleet", "Upgrade gpufleet.")
    return record


def write_record(path: Path, record: Json, mode: int = 0o644) -> None:
    write_text(path, json.dumps({"format": FORMAT, **record}, indent=1) + "\n", mode)


def swap_link(link: Path, target: str | Path) -> None:
    Draft(link).link(target).commit()


def link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        import shutil

        shutil.copyfile(source, target)
