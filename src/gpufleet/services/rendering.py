"""Jinja2, with a filter for each format so that users' text stays text."""

import re
import shlex
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined


def java_property(value: object) -> str:
    """A value for a .properties file, which Java reads as Latin-1."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    units = text.encode("utf-16-be")
    codes = [int.from_bytes(units[index : index + 2]) for index in range(0, len(units), 2)]
    escaped = "".join("\\\\" if code == 92 else chr(code) if 32 <= code < 127 else f"\\u{code:04x}" for code in codes)
    return re.sub("^ ", r"\\ ", escaped)


def unit_word(value: object) -> str:
    """One word of a systemd setting."""
    text = str(value).replace("%", "%%")
    if re.fullmatch(r"[A-Za-z0-9_./:=,@+-]+", text):
        return text
    return '"' + re.sub(r'[\x00-\x1f\x7f"\\;]', lambda match: f"\\x{ord(match[0]):02x}", text) + '"'


def unit_argument(value: object) -> str:
    """One word of ExecStart, where systemd also expands variables."""
    return unit_word(str(value).replace("$", "$$"))


_environment = Environment(
    loader=FileSystemLoader(Path(__file__).parent / "templates"),
    undefined=StrictUndefined,
    keep_trailing_newline=True,
    trim_blocks=True,
    auto_reload=False,
)
_environment.filters.update(
    java_property=java_property, unit_word=unit_word, unit_argument=unit_argument, shell_word=shlex.quote
)


def render(template: str, **values: object) -> str:
    return _environment.get_template(f"{template}.j2").render(values)
