"""Text for people."""

import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from gpufleet.errors import UsageError


def printable(text: str) -> str:
    """Hosts' logs and models' answers must not steer the terminal."""
    return re.sub(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def hanging(text: str, indent: int) -> str:
    return printable(text).replace("\n", "\n" + " " * indent)


def as_json(document: dict[str, Any]) -> list[Text]:
    return [Text(json.dumps({"format": 1, **document}, indent=1))]


def columns(rows: list[list[str]]) -> list[Text]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return [Text(printable(line), style="" if index else "bold") for index, line in enumerate(lines)]


def show(lines: Iterable[Text], output: str | None = None) -> None:
    text = Text("\n").join(lines)
    if output:
        try:
            Path(output).write_text(text.plain + "\n", encoding="utf-8")
        except OSError as error:
            raise UsageError(f"cannot write {output}: {error.strerror}") from None
    elif sys.stdout.isatty():
        Console(soft_wrap=True, highlight=False).print(text)
    else:
        print(text.plain, flush=True)
