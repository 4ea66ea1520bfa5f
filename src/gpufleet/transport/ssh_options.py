"""A host's further options for ssh, in OpenSSH's own words."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from gpufleet.transport.reply import Unreachable
from gpufleet.transport.ssh_config import config_around
from gpufleet.transport.ssh_settings import STRICTNESS, SshSettings

OPTIONS = "ssh_openssh_options"
PROXIES = ("proxycommand", "proxyjump")
# These may hold a password, which every user could read in ssh's command line.
PRIVATE = ("proxycommand", "setenv")
# ssh puts a proxy's %h and %r, and a jump host's name, into a shell command unquoted.
PLAIN_WORD = re.compile(r'"?(?!-)[\w.:%@+/,\[\]-]+"?')


def _named(options: Iterable[str], *names: str) -> list[str]:
    return [one for one in options if one.partition("=")[0].lower() in names]


def fit_to_show(data: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A host's keys without the options that may hold a password, and a note for each that is left out."""
    shown = dict(data)
    given = shown.pop(OPTIONS, None)
    options = [str(one) for one in given] if isinstance(given, list | tuple) else []
    private = _named(options, *PRIVATE)
    if public := [one for one in options if one not in private]:
        shown[OPTIONS] = public
    return shown, [f"{one.partition('=')[0]} may hold a password, so add it to {OPTIONS} yourself" for one in private]


def with_options(settings: SshSettings, given: Any) -> SshSettings:
    """Add the host's further options, which come after its other keys and before ssh_config."""
    if not isinstance(given, list | tuple) or not all(
        re.fullmatch(r"[A-Za-z0-9]+=[^\0\r\n]+", str(one)) for one in given
    ):
        raise Unreachable(f"{OPTIONS} is no list of NAME=VALUE", 'Give one such as ["ProxyJump=bastion"].')

    if _named(given, "stricthostkeychecking"):  # our default would replace an "ask"
        raise Unreachable(f"{OPTIONS} cannot hold StrictHostKeyChecking", f"Set {STRICTNESS}.")
    proxy = _named(given, *PROXIES)[:1]
    rest = [one for one in given if not _named([one], *PROXIES)]
    # The IdentitiesOnly that comes with ssh_key is only a default.
    options = [*_named(rest, "identitiesonly"), *settings.options, *proxy, *rest]
    # ssh_config may have a proxy too. A user may be DOMAIN\name, and is judged only where it is known to be passed on.
    passed_on = ("hostname", "proxyjump", *(["user"] if proxy and "%r" in proxy[0] else []))
    for option in [f"the address={settings.destination}", *_named(options, *passed_on)]:
        name, _, value = option.partition("=")
        if not PLAIN_WORD.fullmatch(value):
            raise Unreachable(f"{name} holds characters that a shell would act on", "Give a plain name.")
    private = _named(options, *PRIVATE)
    config = config_around(settings.config_file, tuple(private)) if private else settings.config_file
    return replace(settings, config_file=config, options=[one for one in options if one not in private])
