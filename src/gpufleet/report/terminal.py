"""Text for people."""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rich.text import Text

from gpufleet.agent.core.disk import write_text
from gpufleet.errors import UsageError
from gpufleet.text import printable


def hanging(text: str, indent: int) -> str:
    return printable(text).replace("\n", "\n" + " " * indent)


def as_json(document: dict[str, Any]) -> list[Text]:
    return [Text(json.dumps({"format": 1, **document}, indent=1))]


def columns(rows: list[list[str]]) -> list[Text]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return [Text(printable(line), style="" if index else "bold") for index, line in enumerate(lines)]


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
