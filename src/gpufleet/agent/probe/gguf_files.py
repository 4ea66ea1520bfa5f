"""The headers of a GGUF model's files, made small enough to travel. snapshot/gguf.py reads them with `gguf`.

A tokenizer makes up nearly all of a header, and that library takes many seconds over one. So it is left out here.
"""

from __future__ import annotations

import base64
import struct
import zlib
from typing import TYPE_CHECKING, Any, Callable, Iterable, Mapping

from ..scripts.hub import NoChoice, gguf_model

if TYPE_CHECKING:
    from ..protocol import readings

HEADER_LIMIT = 64 << 20
_FIRST_READ = 64 << 10
# Beyond the layers of any model, for each of which a key may have a value.
_LONGEST_KEPT = 4096
_MOST_KEYS, _MOST_TENSORS, _MOST_DIMENSIONS = 4096, 65536, 4
_STRING, _ARRAY = 8, 9
_WIDTHS = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_COUNT = struct.Struct("<Q")
_DAMAGED = "has a damaged GGUF header"


class _Fault(Exception):
    pass


class _Header:
    """Reads on as far as it is walked."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read, self.data, self.at = read, read(_FIRST_READ), 0

    def skip(self, count: int) -> None:
        self.at += count
        if self.at > HEADER_LIMIT:
            raise _Fault(_DAMAGED)
        if self.at > len(self.data):
            self.data = self._read(min(HEADER_LIMIT, max(self.at, 12 * len(self.data))))
            if self.at > len(self.data):
                raise _Fault("is cut short, or damaged, in its header")

    def number(self, width: int, most: int = HEADER_LIMIT) -> int:
        self.skip(width)
        value = int.from_bytes(self.data[self.at - width : self.at], "little")
        if value > most:
            raise _Fault(_DAMAGED)
        return value

    def _skip_strings(self, count: int) -> None:
        while count:
            at, data, last = self.at, self.data, len(self.data) - 8
            while count and at <= last:  # without calls, since there are half a million
                at, count = at + 8 + _COUNT.unpack_from(data, at)[0], count - 1
            self.skip(at - self.at)
            if count:
                self.skip(self.number(8))
                count -= 1

    def key(self) -> bytes | None:
        """Walk over a key and its value, and return both unless the value is long."""
        start = self.at
        self._skip_strings(1)
        kind, count = self.number(4), 1
        if kind == _ARRAY:
            kind, count = self.number(4), self.number(8)
        if kind == _STRING:
            self._skip_strings(count)
        elif kind in _WIDTHS:
            self.skip(count * _WIDTHS[kind])
        else:
            raise _Fault(_DAMAGED)
        return self.data[start : self.at] if self.at - start <= _LONGEST_KEPT else None

    def tensors(self, count: int) -> bytes:
        start = self.at
        for _ in range(count):
            self.skip(self.number(8, _LONGEST_KEPT))
            self.skip(8 * self.number(4, _MOST_DIMENSIONS) + 12)
        return self.data[start : self.at]


def _file(name: str, size: int | None, read: Callable[[str, int], bytes]) -> readings.GgufFile | str:
    """Or what is wrong with it."""
    header = _Header(lambda count: read(name, count))
    if header.data.startswith(b"version "):
        return f"{name} is a Git LFS pointer, not the weights"
    if not header.data.startswith(b"GGUF"):
        return f"{name} is {'no GGUF file' if header.data else 'empty'}"
    try:
        header.skip(4)
        if header.number(4, 2**32) not in (2, 3):
            raise _Fault("is not little-endian GGUF of version 2 or 3")
        tensors, keys = header.number(8, _MOST_TENSORS), header.number(8, _MOST_KEYS)
        kept = list(filter(None, (header.key() for _ in range(keys))))
        short = header.data[:16] + _COUNT.pack(len(kept)) + b"".join(kept) + header.tensors(tensors)
    except _Fault as fault:
        return f"{name} {fault}"
    packed = base64.b64encode(zlib.compress(short)).decode()
    return {"name": name, "size": size, "header_size": header.at, "header": packed}


def of_parts(
    parts: Mapping[str, int | None], read: Callable[[str, int], bytes], each: Callable[..., Iterable[Any]] = map
) -> readings.ModelSize:
    found = list(each(lambda name: _file(name, parts[name], read), list(parts)))
    fault = next((one for one in found if isinstance(one, str)), None)
    return {"fault": fault} if fault else {"gguf_files": found}


def measure(
    files: Mapping[str, int | None],
    read: Callable[[str, int], bytes],
    choice: str,
    each: Callable[..., Iterable[Any]] = map,
) -> readings.ModelSize:
    """The model that `choice` names among a repository's files. The other arguments are those of model_size.measure."""
    try:
        names = gguf_model(list(files), choice)
    except NoChoice as error:
        return {"fault": str(error)}
    return of_parts({name: files[name] for name in names}, read, each)
