"""A host's variables as the data that gpufleet and pyinfra read."""

import re
from contextlib import suppress
from typing import Any

from gpufleet.ansible.connection import SSH, SUDO, become_data, ssh_data
from gpufleet.ansible.templates import HostVariables
from gpufleet.ansible.values import boolean, needed
from gpufleet.fleet.host import HostSettings
from gpufleet.fleet.service_keys import BY_KEY, SERVE, is_service_list, is_unparsed_service_list, names_a_kind
from gpufleet.settings import Invalid
from gpufleet.transport.compat import GLOBAL_ARGUMENTS, SSH_DATA_KEYS

PREFIX = "gpufleet_"
SERVICE_KEYS = {*BY_KEY, SERVE}
OUR_KEYS = {*HostSettings.model_fields, *BY_KEY}
# Only the keys that pyinfra reads: sites have their own, such as ssh_allowed_users.
SSH_KEYS = SSH_DATA_KEYS - set(SSH)
ARGUMENTS = GLOBAL_ARGUMENTS - {"_sudo", *SUDO}
SWITCHES = {"ssh_allow_agent", "ssh_look_for_keys", "ssh_forward_agent", "_doas", "_dzdo"}
SWITCHES |= {"_use_sudo_login", "_preserve_sudo_env", "_use_su_login", "_preserve_su_env"}
# users, python3 and address6 are a letter away from our keys, but are no slips.
EVERYDAY = re.compile(r"(address|bundle|prefix|python|user)\w")


def _ours(variables: HostVariables, key: str, given_as: str) -> Any:
    takes_secrets = key in SERVICE_KEYS or key in ("hub_token", "download_env")
    if takes_secrets:
        otherwise = 'give a secret as {"env": "NAME"} or {"file": "PATH"}'
    else:
        otherwise = "" if given_as != key else f"set {PREFIX}{key}, if the variable is your site's own"
    value = needed(variables, given_as, otherwise, decrypt=not takes_secrets)
    if isinstance(value, str) and value.startswith(("[", "{")):
        fix = "In INI, write a Python literal (True, not true), and on a host's line put all of it in double quotes."
        raise Invalid("the value was read as text, not as a list or a dict", fix, given_as)
    return value


def _serve(variables: HostVariables, data: dict[str, Any]) -> dict[str, Any]:
    """What to change in the data for `serve`, which may be the site's own word. `gpufleet_serve` never is."""
    own = data["own_keys"] if isinstance(data.get("own_keys"), list) else []
    if PREFIX + SERVE in variables:
        value = _ours(variables, SERVE, PREFIX + SERVE)
        if value not in (None, []) and not is_service_list(value):
            raise Invalid(
                "the value is no list of services", 'Give a list of dicts, each with a "kind".', PREFIX + SERVE
            )
        return {SERVE: value} | ({"own_keys": [key for key in own if key != SERVE]} if SERVE in own else {})
    if SERVE not in variables or SERVE in own:
        return {}
    value = data[SERVE]
    if isinstance(value, str | list):
        # The site's own may need what only its playbooks define. A template that is left stops removals.
        with suppress(Invalid):
            value = needed(variables, SERVE, decrypt=False)
    _, *named = variables.sources(SERVE)
    has_list = any(is_service_list(one) or is_unparsed_service_list(one) for one in (value, *named))
    return {SERVE: _ours(variables, SERVE, SERVE) if has_list or any(map(names_a_kind, named)) else value}


def host_data(variables: HostVariables, local: bool) -> dict[str, Any]:
    data = {key: variable.value for key, variable in variables.items()}
    for key in variables:
        if key in OUR_KEYS and PREFIX + key not in variables:
            data[key] = _ours(variables, key, key)
        elif key.startswith(PREFIX) and (bare := key.removeprefix(PREFIX)) in OUR_KEYS:
            data[bare] = _ours(variables, bare, key)
        elif key in SWITCHES:
            data[key] = boolean(variables, key)  # INI's `false` is text, which pyinfra would take for true
        elif key in ARGUMENTS or (key in SSH_KEYS and not local):
            data[key] = needed(variables, key)
    data |= _serve(variables, data)
    everyday = [key for key in data if EVERYDAY.fullmatch(key)]
    if everyday and isinstance(own := data.get("own_keys", []), list):
        data["own_keys"] = [*own, *everyday]
    return data | become_data(variables) | ({} if local else ssh_data(variables))
