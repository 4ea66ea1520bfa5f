"""Reading a value that is needed, and so must be rendered and decrypted."""

import re
from typing import Any

from gpufleet.ansible.documents import Vault
from gpufleet.ansible.model import NeedsAnsible
from gpufleet.ansible.templates import ENCRYPTED, HostVariables
from gpufleet.settings import Invalid

BOOLEANS = dict.fromkeys(("true", "yes", "on", "y", "t", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "n", "f", "0"), False
)


def needed(variables: HostVariables, key: str, otherwise: str = "", decrypt: bool = True) -> Any:
    """`otherwise` is a way out besides mending the value."""
    try:
        try:
            return variables.plain(key)
        except NeedsAnsible as reason:
            if not decrypt and any(isinstance(text, Vault) for text in variables.texts(key)):
                fix = "Take it out of the vault, if it is no secret."
                raise Invalid(f"{ENCRYPTED} would reach the hosts as plain text", fix) from None
            return variables.by_ansible(key, reason)
    except Invalid as error:
        raise Invalid(str(error), error.fix + (f" Or {otherwise}." if otherwise else ""), key) from None


def text(variables: HostVariables, key: str, otherwise: str = "") -> str:
    value = needed(variables, key, otherwise)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise Invalid(f"{type(value).__name__} is not allowed here", "Give text, in quotes.", key)
    return str(value)


def boolean(variables: HostVariables, key: str, otherwise: str = "") -> bool:
    word = str(needed(variables, key, otherwise)).strip().lower()
    if word not in BOOLEANS:
        raise Invalid("the value is neither true nor false", "Give true or false, with nothing after it.", key)
    return BOOLEANS[word]


def port(variables: HostVariables, key: str, otherwise: str = "") -> int:
    word = str(needed(variables, key, otherwise)).strip()
    if not re.fullmatch(r"[0-9]{1,5}", word) or not 0 < int(word) < 65536:
        raise Invalid("the value is no port", "Give a whole number from 1 to 65535.", key)
    return int(word)
