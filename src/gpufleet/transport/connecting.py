"""Putting gpufleet's connectors in the place of pyinfra's."""

from pyinfra.api import Host

from gpufleet.transport import compat
from gpufleet.transport.commands import ThisMachine
from gpufleet.transport.openssh import OpenSSH

REPLACEMENTS: dict[type, type[ThisMachine | OpenSSH]] = {
    compat.LocalConnector: ThisMachine,
    compat.SSHConnector: OpenSSH,
}


def prepare(host: Host) -> None:
    """Give the host our connector, before its first command. Others, such as @docker, stay as they are."""
    if ours := REPLACEMENTS.get(type(compat.connector_of(host))):
        compat.replace_connector(host, ours)
