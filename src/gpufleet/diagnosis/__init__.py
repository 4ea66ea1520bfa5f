"""Explains a log: its causes, root cause first, or else the checks to run next."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from gpufleet.diagnosis.judging import Diagnosis


def diagnose_stream(stream: BinaryIO, program: str = "") -> Diagnosis:
    """Read a log to its end, without seeking. Raises ValueError if it is compressed and none of it can be unpacked.

    `program` is the kind of service that wrote it, where that is known. Otherwise the log's own lines tell.
    """
    # Imported late, since a healthy fleet has no log to explain.
    from gpufleet.diagnosis.catalogue import load_catalogue
    from gpufleet.diagnosis.endings import with_cut_exception
    from gpufleet.diagnosis.judging import judge
    from gpufleet.diagnosis.reading import decoded_chunks, line_blocks
    from gpufleet.diagnosis.scanning import scan

    catalogue = load_catalogue()
    blocks = with_cut_exception(line_blocks(decoded_chunks(stream)), catalogue.prompts)
    return judge(scan(blocks, catalogue), catalogue, program)


def diagnose_text(text: str, program: str = "") -> Diagnosis:
    # The byte order mark keeps any text from passing for another format.
    return diagnose_stream(io.BytesIO(text.encode("utf-8-sig", errors="replace")), program)
