"""Reading a streamed reply as it comes, within a deadline."""

from __future__ import annotations

import re
import time
from typing import TYPE_CHECKING, Iterable, Iterator, NamedTuple

from .web import LIMIT, Silent

if TYPE_CHECKING:
    from http.client import HTTPResponse


class Event(NamedTuple):
    type: str
    data: str


def blocks(response: HTTPResponse, deadline: float) -> Iterator[bytes]:
    size = 0
    for block in iter(lambda: response.read1(1 << 16), b""):
        size += len(block)
        if time.monotonic() > deadline or size > LIMIT:
            raise Silent("the stream does not end")
        yield block


def frames(stream: Iterable[bytes], separator: bytes) -> Iterator[bytes]:
    """Split a stream. What follows the last separator was cut short, and is dropped."""
    rest = b""
    for block in stream:
        *whole, rest = (rest + block).split(separator)
        yield from whole


def _with_plain_newlines(stream: Iterable[bytes]) -> Iterator[bytes]:
    after_return = False
    for block in stream:
        # A CRLF may be split between two blocks.
        yield re.sub(b"\r\n?", b"\n", block[1:] if after_return and block.startswith(b"\n") else block)
        after_return = block.endswith(b"\r")


def events(stream: Iterable[bytes]) -> Iterator[Event]:
    """Parse server-sent events. Comments, and events without data, are left out."""
    kind, data = "", []
    for frame in frames(_with_plain_newlines(stream), b"\n"):
        line = frame.decode("utf-8-sig", errors="replace")
        name, _, value = line.partition(":")
        value = value[1:] if value.startswith(" ") else value
        if name == "data":
            data.append(value)
        elif name == "event":
            kind = value
        elif not line:
            if any(data):
                yield Event(kind or "message", "\n".join(data))
            kind, data = "", []
    if any(data):  # some servers leave out the last blank line
        yield Event(kind or "message", "\n".join(data))
