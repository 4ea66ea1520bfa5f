"""Reading a value that is needed, and so must be neither encrypted nor a template."""

import re
from collections.abc import Iterator
from typing import Any

from gpufleet.ansible.documents import Unsafe, Vault
from gpufleet.ansible.model import Variables
from gpufleet.settings import Invalid

TEMPLATE = re.compile(r"\{[{%#]")
BOOLEANS = dict.fromkeys(("true", "yes", "on", "y", "t", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "n", "f", "0"), False
)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def needed(variables: Variables, key: str, otherwise: str = "") -> Any:
    """`otherwise` is a way out besides writing the value."""
    value = variables[key].value
    fix = f"Write the value itself{', or ' if otherwise else ''}{otherwise}."
    for text in _texts(value):
        if isinstance(text, Vault):
            raise Invalid("Ansible Vault is not supported in a value that gpufleet needs", fix, key)
        if TEMPLATE.search(text) and not isinstance(text, Unsafe):
            raise Invalid("Jinja2 is not supported in a value that gpufleet needs", fix, key)
    return value


def text(variables: Variables, key: str, otherwise: str = "") -> str:
    value = needed(variables, key, otherwise)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise Invalid(f"{type(value).__name__} is not allowed here", "Give text, in quotes.", key)
    return str(value)


def boolean(variables: Variables, key: str, otherwise: str = "") -> bool:
    word = str(needed(variables, key, otherwise)).strip().lower()
    if word not in BOOLEANS:
        raise Invalid("the value is neither true nor false", "Give true or false, with nothing after it.", key)
    return BOOLEANS[word]


def port(variables: Variables, key: str, otherwise: str = "") -> int:
    word = str(needed(variables, key, otherwise)).strip()
    if not re.fullmatch(r"[0-9]{1,5}", word) or not 0 < int(word) < 65536:
        raise Invalid("the value is no port", "Give a whole number from 1 to 65535.", key)
    return int(word)
