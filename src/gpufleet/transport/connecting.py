"""Putting gpufleet's connectors in the place of pyinfra's."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pyinfra.api import Host
from pyinfra.connectors.local import LocalConnector
from pyinfra.connectors.ssh import SSHConnector
from pyinfra.connectors.sshuserclient.client import get_ssh_config

from gpufleet.transport.commands import ThisMachine
from gpufleet.transport.openssh import OpenSSH


def _undo_paramikos_login(connector: Any) -> None:
    """Without config.py, pyinfra has connected already, and has written any key that was new to it into known_hosts.

    It overlooks much of that file and of ssh_config, so ssh must judge the key without that line.
    """
    client = connector.client
    transport = client.get_transport()
    if transport and transport.is_active() and connector.data["ssh_strict_host_key_checking"] == "accept-new":
        name, config = connector.data["ssh_hostname"] or connector.host.name, connector.data["ssh_config_file"]
        name = get_ssh_config(config).lookup(name)["hostname"] if get_ssh_config(config) else name
        key, port = transport.get_remote_server_key(), client._ssh_config["port"]
        name = name if port == 22 else f"[{name}]:{port}"
        if not client.get_host_keys().lookup(name):
            with suppress(OSError), Path(client._host_keys_filename).open("r+b") as file:
                before, line, after = file.read().rpartition(f"{name} {key.get_name()} {key.get_base64()}\n".encode())
                if line:
                    file.seek(len(before))
                    file.write(after)
                    file.truncate()
    client.close()


def prepare(host: Host) -> None:
    """Before the host's first command. Other connectors, such as @docker, stay as they are."""
    connector = host.connector
    if type(connector) is LocalConnector:
        host.connector = ThisMachine(host.state, host)
    elif type(connector) is SSHConnector:
        if connector.client:
            _undo_paramikos_login(connector)
        host.connector = OpenSSH(host.state, host)
