"""Completes a log that was cut between a traceback's `raise` line and its exception."""

import re
from collections.abc import Iterable, Iterator, Sequence

from gpufleet.diagnosis.cleaning import plain, split_prefix
from gpufleet.diagnosis.reading import Block
from gpufleet.diagnosis.tracebacks import frames

TAIL_BYTES = 4000
_RAISE = re.compile(r"raise (?P<kind>[\w.]{0,80}(?:Error|Exception))\((?P<arguments>.*)")
_TEXT = re.compile(r"""[fr]?(?P<mark>["'])(?P<text>.*?)(?:(?P=mark)|$)""")


def with_cut_exception(blocks: Iterable[Block], prompts: Sequence[str]) -> Iterator[Block]:
    """The blocks, and then the exception that their last line raises, under that line's number."""
    last = None
    for last in blocks:
        yield last
    if last is None:
        return
    # Python underlines the failing part of a source line.
    data = last.data.rstrip(b" \t\r\n^~`")
    tail = plain(data[-TAIL_BYTES:]).rstrip().decode(errors="replace")
    *before, line = re.split(r"[\r\n]", tail)
    is_prompt = any(re.search(source, tail.rpartition("\n")[2]) for source in prompts)
    if (raised := _RAISE.fullmatch(split_prefix(line)[1])) and frames(before) and not is_prompt:
        literal = _TEXT.match(raised["arguments"])
        exception = f"\r{raised['kind']}: {literal['text'] if literal else '...'}"
        yield Block(exception.encode(), last.first_line + data.count(b"\n"))
