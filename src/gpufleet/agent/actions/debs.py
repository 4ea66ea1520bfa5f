"""Debian's packages in a stack. They are unpacked, not installed, so they need neither root nor Debian."""

from __future__ import annotations

import io
import re
import tarfile
from pathlib import Path
from typing import Iterator

from ..core.common import HostError
from ..core.disk import swap_link

# What is taken from a package, and its place in the stack.
PLACES = {
    r"usr/s?bin/([^/]+)": r"bin/\1",
    r"(?:usr/)?lib/x86_64-linux-gnu/([^/]+\.so[.\d]*)": r"lib/\1",
    r"usr/share/doc/([^/]+)/copyright": r"share/doc/\1/copyright",
}


def _members(deb: Path) -> Iterator[tuple[str, bytes]]:
    """Of an ar archive."""
    with open(deb, "rb") as file:
        file.read(len("!<arch>\n"))
        for header in iter(lambda: file.read(60), b""):
            size = int(header[48:58])
            yield header[:16].decode().strip(), file.read(size + size % 2)[:size]


def _place(name: str) -> str | None:
    for pattern, place in PLACES.items():
        found = re.fullmatch(rf"(?:\./)?{pattern}", name)
        if found:
            return found.expand(place)
    return None


def unpack(deb: Path, stack: Path) -> None:
    data = next(content for name, content in _members(deb) if name.startswith("data.tar"))
    try:
        archive = tarfile.open(fileobj=io.BytesIO(data))  # noqa: SIM115 (it is in memory)
    except tarfile.TarError:
        raise HostError(f"the host's python3 cannot unpack {deb.name}", "Give it one with the lzma module.") from None
    for member in archive:
        place = _place(member.name)
        if place and (member.isfile() or member.issym()):
            target = stack / place
            target.parent.mkdir(parents=True, exist_ok=True)
            if member.issym():
                swap_link(target, Path(member.linkname).name)
            else:
                target.write_bytes(archive.extractfile(member).read())  # type: ignore[union-attr]
                target.chmod(member.mode & 0o755)
