"""One connection to a host: an ssh that has logged in, and takes commands on a socket."""

import os
import time
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

import gevent
from gevent.lock import Semaphore

from gpufleet.transport import keeper
from gpufleet.transport.reply import Unreachable
from gpufleet.transport.ssh_config import Configured
from gpufleet.transport.ssh_errors import explain, last_words
from gpufleet.transport.ssh_settings import SshSettings, as_arguments

ASKPASS = Path(__file__).with_name("askpass.sh")
# With its default MaxStartups, sshd begins to drop logins at ten that are unfinished.
LOGINS_AT_ONCE = 8
# sshd's own LoginGraceTime.
LOGIN_SECONDS = 120
MOST_PROMPTS = 8
# The connection is ours alone, ends with us, and does nothing but carry our commands.
OURS = [
    *("ControlMaster=yes", "ControlPersist=no", "ClearAllForwardings=yes", "ForwardX11=no", "PermitLocalCommand=no"),
    *("RemoteCommand=none", "RequestTTY=no", "LogLevel=INFO", "VisualHostKey=no", "NumberOfPasswordPrompts=1"),
]
# An older ssh would refuse these, and does not print them.
OURS_IF_KNOWN = ["ForkAfterAuthentication=no", "StdinNull=no", "ChannelTimeout=none"]

_jump_hosts: dict[str, Semaphore] = defaultdict(lambda: Semaphore(LOGINS_AT_ONCE))


def _prompt_options(settings: SshSettings) -> list[str]:
    if settings.password:
        return ["BatchMode=no"]
    if settings.passphrase:
        return ["BatchMode=no", "PasswordAuthentication=no", "KbdInteractiveAuthentication=no"]
    return ["BatchMode=yes"]


class Login:
    """It holds no open file, so that their limit does not limit the number of hosts."""

    def __init__(self, settings: SshSettings, connect_seconds: int) -> None:
        self.socket, self._log = keeper.new_path(), keeper.new_path()
        configured = Configured(settings)
        known = [one for one in OURS_IF_KNOWN if one.partition("=")[0].lower() in configured.values]
        options = [*OURS, *known, *_prompt_options(settings), *configured.defaults(connect_seconds)]
        with _jump_hosts[configured.jump_host] if configured.jump_host else nullcontext():
            self._process = self._start(settings, options)
            try:
                self._await_socket()
            except BaseException:
                self.close()
                raise

    def _start(self, settings: SshSettings, options: list[str]) -> keeper.Child:
        argv = ["ssh", "-N", "-S", str(self.socket), *as_arguments(options), *settings.arguments]
        # Before 8.4, ssh uses SSH_ASKPASS only if there is a DISPLAY.
        asking = {"SSH_ASKPASS": str(ASKPASS), "SSH_ASKPASS_REQUIRE": "force"}
        environment = {"DISPLAY": "none", **os.environ, **asking, "GPUFLEET_SSH_FOLDER": str(keeper.folder())}
        reading, writing = os.pipe()
        with open(reading, "rb"):
            with open(writing, "wb") as answers:  # ssh takes 1023 bytes of one, and these fit the pipe
                answers.write(os.fsencode(f"{settings.password[:1024]}\n{settings.passphrase[:1024]}\n") * MOST_PROMPTS)
            return keeper.Child([*argv, "--", settings.destination], environment, self._log, self._log, reading)

    def _await_socket(self) -> None:
        began = time.monotonic()
        while not self.socket.exists():
            waited = time.monotonic() - began
            if not self.is_up:
                raise explain(self._said())
            if waited > LOGIN_SECONDS:
                raise Unreachable(f"the login has not ended after {LOGIN_SECONDS} s", "See where `ssh -v` stops.")
            gevent.sleep(min(max(waited / 20, 0.005), 0.25))

    def _said(self) -> str:
        return self._log.read_text(errors="replace")

    @property
    def is_up(self) -> bool:
        return self._process.status() is None

    def require_up(self) -> None:
        """Raise if the connection is gone, which may be why a command has failed."""
        self._process.status(0.5)  # ssh lets go of its commands just before it ends
        if not self.is_up:
            raise ConnectionError(f"the connection closed: {last_words(self._said())}")

    def close(self) -> None:
        self._process.stop()
