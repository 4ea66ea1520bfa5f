"""Ansible's arguments for ssh, for which a pyinfra inventory has no key."""

import re
import shlex
from collections.abc import Iterator

from gpufleet.ansible.model import Variables
from gpufleet.ansible.values import text
from gpufleet.settings import Invalid

KEYS = ("ansible_ssh_args", "ansible_ssh_common_args", "ansible_ssh_extra_args")
STRICT = "ssh_strict_host_key_checking"
# These change neither the route, nor who logs in, nor what is trusted.
HARMLESS_FLAGS = re.compile(r"-[ACTaqtvx]+")
HARMLESS_OPTIONS = {
    *("batchmode", "compression", "connectionattempts", "connecttimeout", "controlmaster", "controlpath"),
    *("controlpersist", "forwardagent", "forwardx11", "identitiesonly", "loglevel", "preferredauthentications"),
    *("requesttty", "serveralivecountmax", "serveraliveinterval", "tcpkeepalive"),
}
# pyinfra's keys that stand in for an option.
REPLACED_BY = {"stricthostkeychecking": STRICT, "userknownhostsfile": "ssh_known_hosts_file", "-F": "ssh_config_file"}


def _names(arguments: list[str]) -> Iterator[str]:
    """Name the options, without their values: a ProxyCommand may hold a password."""
    words = iter(arguments)
    for word in words:
        if word.startswith("-o"):
            name = re.match(r"\s*([A-Za-z0-9]+)[\s=]", word[2:] or next(words, ""))
            yield name[1] if name else "-o"
        elif not re.match(r"-\w", word):
            yield "an argument"
        elif not HARMLESS_FLAGS.fullmatch(word):
            if len(word) == 2:
                next(words, None)
            yield "ProxyJump (-J)" if word[1] == "J" else word[:2]


def refuse_lost_options(variables: Variables) -> None:
    for key in KEYS:
        if key not in variables or variables[key].value is None:
            continue
        line = text(variables, key, "move the options to ssh_config (~/.ssh/config)")
        try:
            names = {name if name[0] == "-" else name.lower(): name for name in _names(shlex.split(line))}
        except ValueError:
            raise Invalid("a quote is not closed", "Close it.", key) from None
        lost = [name for name in names if name not in HARMLESS_OPTIONS and REPLACED_BY.get(name) not in variables]
        if lost:
            fix = f"Move that from {key} to ssh_config (~/.ssh/config), which Ansible reads too."
            if "-F" in lost:
                fix += " For -F, set ssh_config_file."
            message = (
                f"ssh's arguments are not supported, so {' and '.join(map(names.__getitem__, lost))} would be lost"
            )
            raise Invalid(message, fix, key)
