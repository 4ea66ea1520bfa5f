"""A host's ssh_* keys as arguments for ssh. What the inventory leaves open, ssh_config decides."""

import os
import pwd
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpufleet.transport.reply import Unreachable

STRICTNESS = "ssh_strict_host_key_checking"
PARAMIKO = "ssh_paramiko_connect_kwargs"
# Nobody can answer "ask" for many hosts at once.
CHECKING = {"yes": "yes", "ask": "yes", "accept-new": "accept-new", "no": "no", "off": "no"}
PARAMIKO_KEYS = {
    "port": "ssh_port",
    "username": "ssh_user",
    "password": "ssh_password",
    "passphrase": "ssh_key_password",
    "allow_agent": "ssh_allow_agent",
    "look_for_keys": "ssh_look_for_keys",
}
PARAMIKO_SWITCHES = {
    "compress": "Compression",
    "gss_auth": "GSSAPIAuthentication",
    "gss_deleg_creds": "GSSAPIDelegateCredentials",
}
PARAMIKO_TIMEOUTS = ("timeout", "banner_timeout", "auth_timeout", "channel_timeout")
PARAMIKO_ALGORITHMS = {
    "ciphers": "Ciphers",
    "macs": "MACs",
    "kex": "KexAlgorithms",
    "keys": "HostKeyAlgorithms",
    "pubkeys": "PubkeyAcceptedKeyTypes",
}
DEFAULT_KEYS = ("id_rsa", "id_ecdsa", "id_ed25519")


@dataclass
class SshSettings:
    destination: str
    config_file: str | None
    options: list[str]
    password: str = field(repr=False)
    passphrase: str = field(repr=False)

    @property
    def arguments(self) -> list[str]:
        return [*(["-F", self.config_file] if self.config_file else []), *as_arguments(self.options)]


def as_arguments(options: list[str]) -> list[str]:
    return [f"-o{option}" for option in options]


def quoted(path: str | Path) -> str:
    """A file's name as the value of an option."""
    escaped = os.path.expanduser(path).replace("%", "%%").replace('"', '\\"')
    return f'"{escaped}"'


def other_home() -> Path | None:
    """$HOME/.ssh where that is not the account's own, which is all that ssh would read."""
    folder = Path(os.path.expanduser("~/.ssh"))
    try:
        own = Path(pwd.getpwuid(os.getuid()).pw_dir, ".ssh")
    except KeyError:  # ssh names that
        return None
    return folder if folder != own and os.path.isdir(folder) else None


def _unsupported(what: str) -> Unreachable:
    return Unreachable(f"{what} is not supported", "Remove it, and set what it stands for in ssh_config.")


def _paramiko_options(given: Mapping[str, Any]) -> Iterator[str]:
    for name, value in given.items():
        if name in PARAMIKO_SWITCHES:
            yield f"{PARAMIKO_SWITCHES[name]}={'yes' if value else 'no'}"
        elif name == "disabled_algorithms" and isinstance(value, dict):
            for kind, names in value.items():
                if kind not in PARAMIKO_ALGORITHMS:
                    raise _unsupported(f"{PARAMIKO}: {name}: {kind}")
                if names:
                    yield f"{PARAMIKO_ALGORITHMS[kind]}=-{','.join(names)}"
        elif name not in {*PARAMIKO_KEYS, "key_filename"} and not (
            name in PARAMIKO_TIMEOUTS and isinstance(value, int | float)
        ):
            raise _unsupported(f"{PARAMIKO}: {name}")
    if timeouts := [given[name] for name in PARAMIKO_TIMEOUTS if name in given]:
        yield f"ConnectTimeout={max(1, round(max(timeouts)))}"


def _key_file(name: str, workspace: str | None) -> Path:
    path = Path(os.path.expanduser(name))
    for candidate in (path, Path(workspace or "", path)):
        if os.path.isfile(candidate):
            return candidate.absolute()
    shown = "ssh_key" if "PRIVATE KEY" in name else name
    raise Unreachable(f"there is no key file {shown}", "Set ssh_key to the path of a private key.")


def _identity_options(data: Mapping[str, Any], more: Any, workspace: str | None) -> Iterator[str]:
    names = [data["ssh_key"], *(more if isinstance(more, list | tuple) else [more])]
    keys = [_key_file(str(name), workspace) for name in names if name]
    if keys:
        yield "IdentitiesOnly=yes"  # an agent's other keys would use up the server's MaxAuthTries
    elif not data["ssh_look_for_keys"]:
        yield "IdentityFile=none"
    elif home := other_home():
        keys = [home / name for name in DEFAULT_KEYS if os.path.isfile(home / name)]
    yield from (f"IdentityFile={quoted(key)}" for key in keys)
    if not data["ssh_allow_agent"]:
        yield "IdentityAgent=none"


def read_settings(name: str, given: Mapping[str, Any], strictness: str | None, workspace: str | None) -> SshSettings:
    """`given` has pyinfra's defaults. Its default for `strictness` would override ssh_config."""
    paramiko = {key: value for key, value in (given[PARAMIKO] or {}).items() if value is not None}
    data = {**given, **{ours: paramiko[theirs] for theirs, ours in PARAMIKO_KEYS.items() if theirs in paramiko}}
    if data["ssh_file_transfer_protocol"] not in ("sftp", "scp"):
        raise Unreachable("ssh_file_transfer_protocol is neither sftp nor scp", "Remove it.")
    if strictness is not None and strictness not in CHECKING:
        raise Unreachable(f"{STRICTNESS} cannot be {strictness!r}", f"Use one of: {', '.join(CHECKING)}.")
    for key in ("ssh_password", "ssh_key_password"):
        if "\n" in str(data[key]):
            raise Unreachable(f"{key} holds a line break, which ssh cannot take", "Remove it.")

    known_hosts, config = data["ssh_known_hosts_file"], data["ssh_config_file"]
    if not config and (home := other_home()) and os.path.isfile(home / "config"):
        config = home / "config"
    values = {
        "User": data["ssh_user"] and f'"{data["ssh_user"]}"',
        "Port": data["ssh_port"],
        "UserKnownHostsFile": known_hosts and quoted(known_hosts),
        "StrictHostKeyChecking": strictness and CHECKING[strictness],
        "ForwardAgent": "yes" if data["ssh_forward_agent"] else "no",
    }
    return SshSettings(
        destination=data["ssh_hostname"] or name,
        config_file=os.path.abspath(os.path.expanduser(config)) if config else None,
        options=[
            *(f"{option}={value}" for option, value in values.items() if value),
            *_identity_options(data, paramiko.get("key_filename"), workspace),
            *_paramiko_options(paramiko),
        ],
        password=str(data["ssh_password"] or ""),
        passphrase=str(data["ssh_key_password"] or ""),
    )
