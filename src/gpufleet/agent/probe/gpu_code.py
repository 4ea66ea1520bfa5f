"""Which GPUs a library is compiled for, read from its file: no torch is started, and no toolkit is needed."""

from __future__ import annotations

import mmap
import re
import struct
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Iterator

from ..core import trust

if TYPE_CHECKING:
    from ..protocol.tooling import Code

LIBRARY_LIMIT = 512 << 20
_FATBIN = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_KINDS = {1: "ptx", 2: "binary"}
_ARCH_FLAGS = rb"(?:sm|compute)_\d+[a-z]?(?: (?:sm|compute)_\d+[a-z]?)*"


@contextmanager
def _mapped(path: Path) -> Iterator[mmap.mmap]:
    with trust.opened(path) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if len(data) > LIBRARY_LIMIT:
            raise ValueError("it is too large")
        yield data


def _code(found: set[tuple[str, int]]) -> Code | None:
    def of(kind: str) -> list[tuple[int, int]]:
        return sorted(divmod(number, 10) for one, number in found if one == kind)

    return {"binary": of("binary"), "ptx": of("ptx")} if found else None


def in_library(path: Path) -> Code | None:
    """What `cuobjdump --list-elf --list-ptx` lists. None for a library without GPU code."""
    found = set()
    try:
        with _mapped(path) as data:
            start = data.find(_FATBIN)
            while start >= 0:
                entry = start + 16
                end = entry + struct.unpack_from("<Q", data, start + 8)[0]
                while entry < end:
                    kind, header, payload, architecture = struct.unpack_from("<H2xIQ12xI", data, entry)
                    if kind in _KINDS:
                        found.add((_KINDS[kind], architecture))
                    entry += max(1, header + payload)
                start = data.find(_FATBIN, end)
    except (OSError, ValueError, OverflowError, struct.error):
        return None
    return _code(found)


def in_torch(package: Path) -> Code | None:
    """What torch.cuda.get_arch_list() returns, which is one string in this library."""
    strings = []
    try:
        with _mapped(package / "lib/libtorch_python.so") as data:
            start = data.find(b"sm_")
            while start >= 0:
                match = re.match(_ARCH_FLAGS, data[start : start + 1000])
                strings.append(match[0] if match else b"")
                start = data.find(b"sm_", start + max(1, len(strings[-1])))
    except (OSError, ValueError):
        return None
    flags = re.findall(rb"(sm|compute)_(\d+)", max(strings, key=len, default=b""))
    return _code({("binary" if kind == b"sm" else "ptx", int(number)) for kind, number in flags})
