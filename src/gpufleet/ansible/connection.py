"""Ansible's connection and become variables as pyinfra's keys."""

import os
import re
from collections.abc import Callable
from typing import Any

from gpufleet.ansible.ssh_options import CONFIG_FILE, Option, in_order, read_options
from gpufleet.ansible.templates import HostVariables
from gpufleet.ansible.values import BOOLEANS, boolean, needed, port, text
from gpufleet.settings import Invalid
from gpufleet.transport.ssh_options import OPTIONS
from gpufleet.transport.ssh_settings import STRICTNESS

Reader = Callable[[HostVariables, str, str], Any]


def _checking(variables: HostVariables, key: str, otherwise: str) -> str:
    value = needed(variables, key, otherwise)
    if key == STRICTNESS and value in ("accept-new", "ask"):
        return str(value)
    # YAML reads a bare yes or no as a boolean, which pyinfra refuses.
    return "yes" if boolean(variables, key) else "no"


def _key_file(variables: HostVariables, key: str, otherwise: str) -> str:
    value = text(variables, key, otherwise)
    # pyinfra would quote the "file" that it cannot find.
    if "PRIVATE KEY" in value:
        raise Invalid("a key in the inventory is not supported", "Give the key's file.", key)
    return value


# Of several spellings the first wins, wherever each is set, as in Ansible.
SSH: dict[str, tuple[Reader, list[str]]] = {
    "ssh_hostname": (text, ["ansible_ssh_host", "ansible_host"]),
    "ssh_user": (text, ["ansible_ssh_user", "ansible_user"]),
    "ssh_port": (port, ["ansible_ssh_port", "ansible_port"]),
    "ssh_key": (_key_file, ["ansible_ssh_private_key_file", "ansible_private_key_file"]),
    "ssh_key_password": (text, ["ansible_ssh_private_key_passphrase", "ansible_private_key_passphrase"]),
    "ssh_password": (text, ["ansible_ssh_password", "ansible_ssh_pass", "ansible_password"]),
    STRICTNESS: (_checking, ["ansible_ssh_host_key_checking", "ansible_host_key_checking"]),
}
BECOME: dict[str, tuple[Reader, list[str]]] = {"_sudo": (boolean, ["ansible_become"])}
SUDO: dict[str, tuple[Reader, list[str]]] = {
    "_sudo_user": (text, ["ansible_sudo_user", "ansible_become_user"]),
    "_sudo_password": (text, ["ansible_sudo_pass", "ansible_become_pass", "ansible_become_password"]),
}
OPTION_KEYS = {
    "User": "ssh_user",
    "Port": "ssh_port",
    "StrictHostKeyChecking": STRICTNESS,
    "UserKnownHostsFile": "ssh_known_hosts_file",
    "ForwardAgent": "ssh_forward_agent",
    CONFIG_FILE: "ssh_config_file",
}
PUBLIC_KEY = re.compile(r"(ssh|ecdsa|sk)-\S+ AAAA")
CHECKING = {word: word for word in ("yes", "no", "ask", "accept-new")} | {"true": "yes", "false": "no", "off": "no"}


def _names_omit(variables: HostVariables, key: str) -> bool:
    return any(re.search(r"\bomit\b", written) for written in variables.texts(key))


def _given(variables: HostVariables, *keys: str, otherwise: str = "") -> str | None:
    for key in keys:
        if key not in variables or variables[key].value in (None, ""):
            continue
        if (value := needed(variables, key, otherwise)) not in (None, ""):
            return key
        # The host's name or port 22 could be another machine.
        if key.endswith(("host", "hostname", "port")) and (value == "" or not _names_omit(variables, key)):
            fix = "Set the variable or the environment variable that it reads, or add `| default(VALUE, true)`."
            raise Invalid("the template gives an empty value", fix, key)
    return None


def _translate(variables: HostVariables, table: dict[str, tuple[Reader, list[str]]]) -> dict[str, Any]:
    data = {}
    for ours, (read, theirs) in table.items():
        # pyinfra's key wins even when empty: that is how a value for Ansible alone is set aside.
        otherwise = "" if ours in variables else f"set {ours}, which wins and may be empty"
        if key := _given(variables, *([ours] if ours in variables else theirs), otherwise=otherwise):
            data[ours] = read(variables, key, otherwise)
        elif ours in variables:
            data[ours] = needed(variables, ours)
    return data


def _choice(variables: HostVariables, key: str, supported: list[str], fix: str) -> str:
    """The plugin or program that `key` names. The first is the default."""
    if not _given(variables, key):
        return supported[0]
    name = re.sub(r"^ansible\.(builtin|legacy)\.|^/\S*/", "", text(variables, key))
    if name not in supported:
        # Only a single word is quoted: a command line could hold a password.
        raise Invalid(f"{name if re.fullmatch(r'[a-z0-9_.]+', name) else 'this value'} is not supported", fix, key)
    return name


def is_local(variables: HostVariables) -> bool:
    fix = "Use ssh or local, or give an inventory without this host."
    supported = ["ssh", "smart", "paramiko", "paramiko_ssh", "local"]
    return _choice(variables, "ansible_connection", supported, fix) == "local"


def _arguments(variables: HostVariables, *keys: str) -> list[Option]:
    return [one for key in keys if _given(variables, key) for one in read_options(text(variables, key), key)]


def _as_key(option: Option) -> tuple[str, Any] | None:
    """pyinfra's key and its value, for an option that has one."""
    if not any(map(option.is_for, OPTION_KEYS)):
        return None
    word, *others = option.words or [""]
    if not word:
        raise Invalid(f"the value of {option.name} is empty", "Give one, or remove the option.", option.key)
    if option.is_for("UserKnownHostsFile"):  # the key is one file, with no tokens
        return None if others or word == "none" or re.search(r"[%$]", word) else ("ssh_known_hosts_file", word)
    if option.is_for("ForwardAgent"):
        return "ssh_forward_agent", BOOLEANS.get(word.lower(), True)  # or else it is the agent's socket
    if option.is_for(CONFIG_FILE):
        return "ssh_config_file", os.devnull if word == "none" else word
    if option.is_for("User") and not others:
        return "ssh_user", word
    if option.is_for("Port") and not others and re.fullmatch(r"[0-9]{1,5}", word) and 0 < int(word) < 65536:
        return "ssh_port", int(word)
    if option.is_for("StrictHostKeyChecking") and not others and word.lower() in CHECKING:
        return STRICTNESS, CHECKING[word.lower()]
    raise Invalid(f"ssh does not take this value for {option.name}", "See `man ssh_config`.", option.key)


def _with_arguments(variables: HostVariables, data: dict[str, Any]) -> dict[str, Any]:
    """Ansible gives ssh its ssh_args, then its other variables, then the common and the extra arguments."""
    early = _arguments(variables, "ansible_ssh_args")
    if key := _given(variables, "ansible_ssh_timeout"):
        if not re.fullmatch("[0-9]{1,6}", seconds := text(variables, key)):
            raise Invalid("the value is no number of seconds", "Give a whole number.", key)
        early.append(Option("ConnectTimeout", seconds, key))
    late = _arguments(variables, "ansible_ssh_common_args", "ansible_ssh_extra_args")
    # Ansible gives ssh no option for a host_key_checking that is on.
    by_variables = {key for key, value in data.items() if (key, value) != (STRICTNESS, "yes")}
    settled, passed_on = {key for key in OPTION_KEYS.values() if key in variables}, []
    for option in in_order([*early, *late]):
        ours = next((key for name, key in OPTION_KEYS.items() if option.is_for(name)), None)
        if ours in settled or (ours in by_variables and option not in early):
            continue
        settled |= {ours} if ours else set()
        if pair := _as_key(option):
            data[pair[0]] = pair[1]
        if not pair or (option.is_for("ForwardAgent") and option.words[0].lower() not in BOOLEANS):
            passed_on.append(f"{option.name}={option.value}")
    own = needed(variables, OPTIONS) or [] if OPTIONS in variables else []
    if not isinstance(own, list):
        raise Invalid("the value is no list", 'Give a list such as ["ProxyJump=bastion"].', OPTIONS)
    return data | ({OPTIONS: [*own, *passed_on]} if passed_on or OPTIONS in variables else {})


def ssh_data(variables: HostVariables) -> dict[str, Any]:
    # Sites keep the key that their playbooks authorise under this name. Nobody can log in with its text.
    if "ssh_key" in variables and PUBLIC_KEY.match(str(variables["ssh_key"].value)):
        del variables["ssh_key"]
        return {"ssh_key": ""} | ssh_data(variables)
    move = "Give a ProxyCommand in ansible_ssh_common_args instead."
    _choice(variables, "ansible_ssh_executable", ["ssh"], move)
    if key := _given(variables, "ansible_paramiko_proxy_command"):
        raise Invalid("it is not supported", move, key)
    if "ssh_key" not in variables and (key := _given(variables, "ansible_ssh_private_key", "ansible_private_key")):
        raise Invalid("a key in the inventory is not supported", "Set ssh_key to the key's file.", key)
    return _with_arguments(variables, _translate(variables, SSH))


def become_data(variables: HostVariables) -> dict[str, Any]:
    data = _translate(variables, BECOME)
    if not data.get("_sudo"):
        return data
    if "_sudo" not in variables:
        fix = "Use sudo, or set _sudo to false and use pyinfra's _su_user, _doas or _dzdo."
        for key in ("ansible_become_method", "ansible_become_exe", "ansible_sudo_exe"):
            _choice(variables, key, ["sudo"], fix)
    return data | _translate(variables, SUDO)
