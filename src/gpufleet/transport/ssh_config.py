"""What ssh makes of its configuration for a host, and our defaults for what that leaves open."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from gpufleet.agent.core.common import tail
from gpufleet.transport import keeper
from gpufleet.transport.reply import Unreachable
from gpufleet.transport.ssh_settings import SshSettings, other_home, quoted

# `Match exec` and CanonicalizeHostname can take their time.
READING_SECONDS = 30
# With ssh's ServerAliveCountMax of 3, a dead link is noticed in 60 s.
ALIVE_SECONDS = 15

_FILE_READ = re.compile(r"^debug1: Reading configuration data (.*?)\r?$", re.MULTILINE)
_ASK = re.compile(r"""^\s*StrictHostKeyChecking[\s="']+ask""", re.MULTILINE | re.IGNORECASE)


class Configured:
    """As `ssh -G` prints it."""

    def __init__(self, settings: SshSettings) -> None:
        self.settings = settings
        # In BatchMode, Debian's ssh shows a ServerAliveInterval that nobody has set.
        argv = ["ssh", "-G", "-T", "-v", "-oBatchMode=no", *settings.arguments, "--", settings.destination]
        files = keeper.new_path(), keeper.new_path()
        child = keeper.Child(argv, os.environ, *files)
        try:
            status = child.status(READING_SECONDS)
            output, log = (os.fsdecode(file.read_bytes()) for file in files)
        finally:
            child.stop()
            for file in files:
                file.unlink()
        if status is None:
            fix = "Look at the `Match exec` and CanonicalizeHostname of your ssh_config."
            raise Unreachable(f"ssh has not read its configuration after {READING_SECONDS} s", fix)
        if status == 127:
            raise Unreachable("this machine has no `ssh`", "Install OpenSSH's client (openssh-client).")
        if status:
            said = "\n".join(line for line in log.splitlines() if not line.startswith(("debug", "OpenSSH_")))
            raise Unreachable(f"ssh refuses its settings: {tail(said, 3)}", "Fix ssh_config, or the host's ssh_* keys.")
        self.values = dict(line.partition(" ")[::2] for line in output.splitlines())
        self.files: list[str] = _FILE_READ.findall(log)

    @property
    def jump_host(self) -> str | None:
        first = self.values.get("proxyjump", "").split(",")[0].rpartition("@")[2]
        return first or self.values.get("proxycommand")

    def defaults(self, connect_seconds: int) -> list[str]:
        options = []
        if self.values["stricthostkeychecking"] == "ask":
            options.append(f"StrictHostKeyChecking={'yes' if self._is_told_to_ask() else 'accept-new'}")
        if self.values["serveraliveinterval"] == "0":
            options.append(f"ServerAliveInterval={ALIVE_SECONDS}")
        if self.values["connecttimeout"] == "none":
            # It counts the login at the jump host too.
            options.append(f"ConnectTimeout={connect_seconds * (2 if self.jump_host else 1)}")
        if self.values["userknownhostsfile"].endswith("/.ssh/known_hosts2") and (home := other_home()):
            options.append(f"UserKnownHostsFile={quoted(home / 'known_hosts')} {self.values['userknownhostsfile']}")
        return options

    def _is_told_to_ask(self) -> bool:
        """ssh prints "ask" also where nothing is set. Only there does a value after all others have an effect."""
        if not any(map(_mentions_ask, self.files)):
            return False
        config = config_around(self.settings.config_file, last=("Match final all", "StrictHostKeyChecking accept-new"))
        again = Configured(replace(self.settings, config_file=config))
        return again.values["stricthostkeychecking"] != "accept-new"


@cache
def _mentions_ask(file: str) -> bool:
    with suppress(OSError):
        return bool(_ASK.search(Path(file).read_text(errors="replace")))
    return True


@cache
def config_around(own: str | None, first: tuple[str, ...] = (), last: tuple[str, ...] = ()) -> str:
    """A private ssh_config that includes the user's."""
    if own and not os.path.exists(own):  # Include would pass over it
        raise Unreachable(f"there is no file {own}", "Correct ssh_config_file.")
    files = [own] if own else ["~/.ssh/config", "/etc/ssh/ssh_config"]
    path = keeper.new_path()
    path.write_text("\n".join([*first, *(f'Include "{file}"' for file in files if file != os.devnull), *last, ""]))
    return str(path)
