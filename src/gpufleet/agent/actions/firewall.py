"""An nftables table of our own, which closes the unauthenticated ports to all but the host's peers."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from ..core import audit, history, records, systemd, trust
from ..core.common import run, say, which
from ..core.disk import delete, write_text
from ..core.layout import Layout
from ..core.lease import flocked
from ..core.prefix import owner
from ..probe.firewall import loaded_digest, table, unit_file

if TYPE_CHECKING:
    from ..protocol.readings import FirewallRules

PICKED_PORTS = Path("/proc/sys/net/ipv4/ip_local_port_range")
UNIT = """\
# Written by gpufleet.
[Unit]
Description=gpufleet firewall for {prefix}
RequiresMountsFor={prefix}
# nftables.service flushes every table when it starts or reloads.
After=nftables.service
PartOf=nftables.service
ReloadPropagatedFrom=nftables.service
Before=network-online.target

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart={nft} -f {rules}
ExecReload={nft} -f {rules}

[Install]
WantedBy=multi-user.target nftables.service
"""


def _rules_file(layout: Layout) -> Path:
    return layout.firewall.with_suffix(".nft")


def _emptying(layout: Layout) -> str:
    """Naming the table first makes it, so that deleting it cannot fail."""
    return f"table inet {table(layout)}\ndelete table inet {table(layout)}\n"


def _chain(name: str, lines: list[str]) -> str:
    return f"    chain {name} {{\n" + "".join(f"        {line}\n" for line in lines) + "    }\n"


def _random_ports(layout: Layout, chosen: list[int], sources: list[str]) -> list[str]:
    """The ranks of a model listen on ports that the kernel picks, as other programs do.

    Whose a port is shows only on the way out, so it is the answer to a stranger's first packet that is dropped.
    """
    ids, picked = owner(layout.user), "-".join(PICKED_PORTS.read_text().split())
    return [
        "type filter hook output priority -10; policy accept;",
        "oif lo accept",
        f"tcp sport {{ {', '.join(map(str, chosen))} }} accept",
        *(f"{'ip6' if ':' in source else 'ip'} daddr {source} accept" for source in sources),
        f"meta skuid {ids[0] if ids else 0} tcp sport {picked} tcp flags & (syn | ack) == syn | ack drop",
    ]


def _rules(layout: Layout, wanted: FirewallRules) -> str:
    # A rollback must find its ports closed too.
    released = [one for folder in history.kept(layout) for one in history.health_of(folder).values()]
    ports = sorted({*wanted["ports"], *(port for one in released for port in one["open_ports"])})
    sources = sorted({*wanted["peers"].values(), *wanted["further"]})
    lines = [
        "type filter hook input priority -10; policy accept;",
        "meta l4proto != tcp accept",
        f"tcp dport != {{ {', '.join(map(str, ports))} }} accept",
        "iif lo accept",
        *(f"{'ip6' if ':' in source else 'ip'} saddr {source} accept" for source in sources),
        "meta l4proto tcp reject with tcp reset",
    ]
    chains = _chain("input", lines)
    if chosen := wanted.get("chosen_ports"):
        chains += _chain("output", _random_ports(layout, chosen, sources))
    return f"{_emptying(layout)}table inet {table(layout)} {{\n{chains}}}\n"


def _load(layout: Layout, wanted: FirewallRules) -> None:
    rules = _rules(layout, wanted)
    if not layout.firewall.exists():  # so that remove finds the table, however this step ends
        write_text(layout.firewall, records.FIREWALL.text({**wanted, "loaded": ""}))
    run(["nft", "-f", "-"], 30, stdin=rules, fix="The host's kernel must allow nftables; a container often does not.")
    write_text(_rules_file(layout), rules, spares=layout.spares)
    write_text(
        layout.firewall, records.FIREWALL.text({**wanted, "loaded": loaded_digest(layout)}), spares=layout.spares
    )


def refresh(layout: Layout) -> None:
    """Load the rules again, after the kept releases have changed."""
    record = records.read(layout.firewall, records.FIREWALL)
    if record:
        _load(layout, record)


def apply(layout: Layout, wanted: FirewallRules | None) -> None:
    with flocked(layout), audit.recorded(layout, "set the firewall" if wanted else "remove the firewall"):
        if wanted is None:
            remove(layout)
            return
        say(f"closing port {', '.join(map(str, wanted['ports']))} to all but its peers")
        _load(layout, wanted)
        if systemd.booted():
            unit = UNIT.format(
                prefix=layout.prefix, nft=which("nft", trust.own_path(os.environ["PATH"])), rules=_rules_file(layout)
            )
            write_text(unit_file(layout), unit)
            systemd.systemctl("enable", "--now", unit_file(layout).name)


def admit(layout: Layout, peers: dict[str, str]) -> None:
    with flocked(layout), audit.recorded(layout, f"let {', '.join(peers)} through the firewall"):
        record = records.read(layout.firewall, records.FIREWALL)
        if record:
            say(f"letting {', '.join(peers)} through the firewall")
            record["peers"].update(peers)
            _load(layout, record)


def remove(layout: Layout) -> None:
    if not layout.firewall.exists():
        return
    say("removing the firewall")
    if unit_file(layout).exists():
        systemd.systemctl("disable", "--now", unit_file(layout).name)
        delete(unit_file(layout))
        systemd.systemctl("daemon-reload")
    run(["nft", "-f", "-"], 30, stdin=_emptying(layout))
    delete(_rules_file(layout))
    delete(layout.firewall)
