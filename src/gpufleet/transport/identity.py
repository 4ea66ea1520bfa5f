"""Who this process is, as hosts' leases name it."""

import getpass
import os
import secrets
import socket
from functools import cache

from gpufleet.children import COMMAND_VARIABLE

# A command hands its leases on to the deploys that it starts.
TOKEN_VARIABLE = "GPUFLEET_LOCK_TOKEN"
INHERITED = TOKEN_VARIABLE in os.environ
TOKEN = os.environ.get(TOKEN_VARIABLE) or secrets.token_hex(8)


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid {os.getuid()}"


@cache
def identity(local: bool) -> dict[str, object]:
    user, behind_sudo = f"{user_name()}@{socket.gethostname()}", os.environ.get("SUDO_USER")
    user = f"{behind_sudo} as {user}" if behind_sudo and behind_sudo != user_name() else user
    # This process runs the workspace's code already, so a prefix in the workspace may rest on its owner.
    own = {"pid": os.getpid(), "senders": [os.stat(".").st_uid]} if local else {"pid": None}
    command = os.environ.get(COMMAND_VARIABLE, "deploy")
    return {"token": TOKEN, "who": f"{user} (pid {os.getpid()})", "user": user, "command": command, **own}
