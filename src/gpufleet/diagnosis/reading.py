"""Turns a stream in any common encoding into bounded blocks of UTF-8 lines."""

import codecs
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import BinaryIO

CHUNK_BYTES = 1 << 19
# A line too long for one block is cut. The parts overlap, so that a message at the cut is whole in one of them.
OVERLAP_BYTES = 2048
SNIFF_BYTES = 4096
GZIP_MAGIC = b"\x1f\x8b"
OTHER_ARCHIVES = {b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd", b"BZh91AY": "bzip2", b"PK\x03\x04": "zip"}
# zlib drops the output of a call that fails, so this is also the most input that damage can take with it.
GZIP_STEP_BYTES = 1 << 14


@dataclass(frozen=True)
class Block:
    data: bytes
    first_line: int


def decoded_chunks(stream: BinaryIO) -> Iterator[bytes]:
    head, chunks = _peek(iter(lambda: stream.read(CHUNK_BYTES) or b"", b""))
    if head.startswith(GZIP_MAGIC):
        head, chunks = _peek(_gunzip(chunks))
    for magic, name in OTHER_ARCHIVES.items():
        if head.startswith(magic):
            raise ValueError(f"it is packed with {name}; unpack it, or pipe it in")
    encoding = _wide_encoding(head)
    if encoding is None:
        yield next(chunks).removeprefix(codecs.BOM_UTF8)
        yield from chunks
    else:
        yield from (text.encode() for text in codecs.iterdecode(chunks, encoding, errors="replace"))


def line_blocks(chunks: Iterable[bytes]) -> Iterator[Block]:
    """Lines are numbered as `grep -n` does, except in a file that has only CR for line ends."""
    pending, line = b"", 1
    only_cr = True
    for chunk, last in _batches(chunks):
        only_cr = only_cr and b"\n" not in chunk
        pending += chunk.replace(b"\r", b"\n") if only_cr else chunk
        end = len(pending) if last else pending.rfind(b"\n") + 1
        if len(pending) - end > CHUNK_BYTES:
            data, pending = pending, pending[-OVERLAP_BYTES:]
        else:
            data, pending = pending[:end], pending[end:]
        if data:
            yield Block(data, line)
            line += data.count(b"\n")


def _batches(chunks: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
    """Pipes give small reads, and each block has a fixed cost. The last batch is flagged."""
    batch = bytearray()
    for chunk in chunks:
        batch += chunk
        if len(batch) >= CHUNK_BYTES:
            yield bytes(batch), False
            batch.clear()
    yield bytes(batch), True


def _peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    start = b""
    for chunk in chunks:
        start += chunk
        if len(start) >= SNIFF_BYTES:
            break
    return start[:SNIFF_BYTES], chain([start], chunks)


def _wide_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Logs are mostly ASCII, where UTF-16 has a zero in every other byte. A hole left by a crash has them in both.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _gunzip(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Every member in turn, up to the first damage."""
    unpacker = zlib.decompressobj(wbits=31)
    readable = False
    for data in (chunk[at : at + GZIP_STEP_BYTES] for chunk in chunks for at in range(0, len(chunk), GZIP_STEP_BYTES)):
        more = True
        while more:
            before = unpacker.copy()
            try:
                text = unpacker.decompress(data, CHUNK_BYTES)
            except zlib.error as error:
                text = b"".join(_salvage(before, data))
                if not (readable or text):
                    raise ValueError(f"the gzip data is damaged, and none of it can be read ({error})") from None
                yield text
                return
            readable = readable or bool(text) or unpacker.eof
            yield text
            data = unpacker.unused_data if unpacker.eof else unpacker.unconsumed_tail
            more = bool(data) or len(text) == CHUNK_BYTES
            if unpacker.eof:
                unpacker = zlib.decompressobj(wbits=31)
    if not readable:
        raise ValueError("the gzip data is cut short, and none of it can be read")


def _salvage(unpacker: "zlib._Decompress", data: bytes) -> Iterator[bytes]:
    try:
        for at in range(len(data)):
            yield unpacker.decompress(data[at : at + 1])
    except zlib.error:
        return
