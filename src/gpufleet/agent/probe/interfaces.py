"""Which network interface has which address."""

from __future__ import annotations

import fcntl
import ipaddress
import socket
import struct
from contextlib import suppress
from pathlib import Path

from ..core.disk import read_text

_SIOCGIFADDR = 0x8915


def by_address() -> dict[str, str]:
    """Name the interface of each address. Of IPv4 addresses, only each interface's first."""
    rows = [line.split() for line in (read_text(Path("/proc/net/if_inet6")) or "").splitlines()]
    found = {str(ipaddress.IPv6Address(int(row[0], 16))): row[-1] for row in rows}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                reply = fcntl.ioctl(handle, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                found[socket.inet_ntoa(reply[20:24])] = name
    return found
