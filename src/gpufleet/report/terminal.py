"""Text for people."""

import json
import os
import sys
import textwrap
from collections.abc import Iterable
from itertools import zip_longest
from pathlib import Path
from typing import Any

from rich.text import Text

from gpufleet.agent.core.disk import write_text
from gpufleet.errors import UsageError
from gpufleet.text import printable

NARROWEST = 10


def hanging(text: str, indent: int) -> str:
    return printable(text).replace("\n", "\n" + " " * indent)


def as_json(document: dict[str, Any]) -> list[Text]:
    return [Text(json.dumps({"format": 1, **document}, indent=1))]


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds:.0f}s"


def columns(rows: list[list[str]], width: int | None = None) -> list[Text]:
    """The first row is the head. To fit `width`, the widest columns wrap."""
    rows = [[" ".join(printable(cell).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    while width and sum(widths) + 2 * len(widths[1:]) > width and max(widths) > NARROWEST:
        widths[widths.index(max(widths))] -= 1
    lines = []
    for index, row in enumerate(rows):
        cells = [textwrap.wrap(cell, most or 1, break_on_hyphens=False) for cell, most in zip(row, widths, strict=True)]
        for parts in zip_longest(*cells, fillvalue=""):
            lines.append(Text("  ".join(map(str.ljust, parts, widths)).rstrip(), style="" if index else "bold"))
    return lines


def _save(path: Path, text: str) -> None:
    """In one step where it can be, since Prometheus's textfile collector may read at any moment."""
    plain_file = not path.is_symlink() and (path.is_file() or not path.exists())
    if plain_file and os.access(path.parent, os.W_OK):
        write_text(path, text, path.stat().st_mode & 0o777 if path.exists() else 0o666)
    else:
        path.write_text(text, encoding="utf-8")


def show(lines: Iterable[Text], output: str | None = None) -> None:
    text = Text("\n").join(lines)
    if output:
        try:
            _save(Path(output), text.plain + "\n")
        except OSError as error:
            raise UsageError(f"cannot write {output}: {error.strerror}") from None
    elif sys.stdout.isatty() and text.spans:
        from rich.console import Console  # slow to import

        Console(soft_wrap=True, highlight=False).print(text)
    else:
        print(text.plain, flush=True)
