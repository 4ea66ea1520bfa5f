"""Command lines that mean the same to sh, zsh, fish and csh, with passwords on their input."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pyinfra.api import StringCommand

from gpufleet.transport.compat import wrap_command
from gpufleet.transport.reply import INPUT_TAKEN

SH = "/bin/sh"
MARK = "gpufleet-input"
# A login script may read some lines, and sudo reads a password only if it needs one. So what is meant for a command
# comes after spare lines and a mark, and this skips to the mark. `sudo -i` would expand a variable without braces.
GATE = f'while read -r line; do if [ "${{line}}" = {MARK} ]; then exec "$@"; fi; done; echo {INPUT_TAKEN} >&2; exit 125'
OPENING = b"\n" * 16 + f"{MARK}\n".encode()

INNER_KEYS = ("_env", "_chdir", "_shell_executable")
SU_KEYS = ("_su_user", "_use_su_login", "_su_shell", "_preserve_su_env")
SUDO_KEYS = ("_sudo", "_sudo_user", "_use_sudo_login", "_preserve_sudo_env")
OTHER_KEYS = ("_doas", "_doas_user", "_dzdo", "_dzdo_user")


@dataclass(frozen=True)
class Line:
    """A program with its arguments, and what its input must start with."""

    text: str
    opening: bytes = b""

    def gated(self, password: str = "") -> "Line":
        answer = f"{password}\n".encode() if password else b""
        return Line(f"{SH} -c {shlex.quote(GATE)} sh {self.text}", OPENING + answer + self.opening)

    def through(self, arguments: Mapping[str, Any], keys: tuple[str, ...]) -> "Line":
        chosen = {key: arguments[key] for key in keys if key in arguments}
        return Line(wrap_command(self.text, {"_shell_executable": None, **chosen}), self.opening)


def portable(script: str) -> str:
    """Encode a script: in quotes, csh still minds ! and line breaks, fish backslashes, and `sudo -i` dollars."""
    encoded = re.sub(r"[!\n\\$']", lambda found: f"\\0{ord(found[0]):03o}", script)
    return f"""{SH} -c 'eval "$(printf %b "${{1}}")"' sh '{encoded}'"""


def _with_sudo_password(line: Line, arguments: Mapping[str, Any]) -> Line:
    """pyinfra would put it in a command line, for a script in /tmp to print."""
    flags = ["-i"] * bool(arguments.get("_use_sudo_login")) + ["-E"] * bool(arguments.get("_preserve_sudo_env"))
    user = ["-u", arguments["_sudo_user"]] if arguments.get("_sudo_user") else []
    sudo = shlex.join(["sudo", "-H", "-S", "-k", "-p", "", *flags, *user])
    return Line(f"{sudo} {line.text}", line.opening).gated(arguments["_sudo_password"])


def command_line(command: StringCommand, arguments: Mapping[str, Any], has_input: bool) -> Line:
    """pyinfra's global arguments, applied from the inside out."""
    sudo_password = arguments.get("_sudo") and arguments.get("_sudo_password")
    su_password = arguments.get("_su_user") and arguments.get("_su_password")
    shell = arguments.get("_shell_executable", "sh")
    text = StringCommand(command).get_raw_value()  # facts give a plain str
    line = Line(text).through({**arguments, "_shell_executable": shell}, INNER_KEYS)
    is_gated = has_input or sudo_password or su_password
    if shell is None:  # the command is meant for the login shell
        line = Line(portable(line.text)) if is_gated else line
    elif re.search(r"[!\n\\]", line.text) or arguments.get("_use_sudo_login"):
        line = Line(portable(f"exec {line.text}"))
    line = (line.gated() if is_gated else line).through(arguments, SU_KEYS)
    if su_password:
        line = line.gated(su_password)
    line = _with_sudo_password(line, arguments) if sudo_password else line.through(arguments, SUDO_KEYS)
    return line.through(arguments, OTHER_KEYS)
