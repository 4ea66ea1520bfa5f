"""Which ports a host's firewall closes, and whom it lets in."""

import ipaddress
from collections.abc import Iterator

from gpufleet.errors import PlanProblem
from gpufleet.plan.model import HostPlan, Plan
from gpufleet.snapshot.host import Snapshot
from gpufleet.snapshot.records import Firewall


def source_of(peer: HostPlan) -> str | None:
    try:
        return str(ipaddress.ip_address(peer.ip or ""))
    except ValueError:
        return None


def plan_firewall(host: HostPlan, snapshot: Snapshot, plan: Plan) -> Firewall | None:
    """A peer that was not examined keeps the address that it had."""
    further = host.host.settings.peer_firewall
    ports = sorted({port for service in host.services for port in service.spec.unauthenticated_ports(service)})
    if further is None or not ports:
        return None
    remembered = snapshot.firewall.peers if snapshot.firewall else {}
    clients = {client.host for service in host.services for client in service.clients} - {host.host.name}
    clients |= host.partners.keys()
    peers = {}
    for name in sorted(clients):
        theirs = plan[name].snapshot
        if theirs and theirs.quarantined and not any(one.pid for one in theirs.services.values()):
            continue
        if address := source_of(plan[name]) or remembered.get(name):
            peers[name] = address
    own = sorted({port for service in host.services for _, port in service.spec.all_ports(service.ports)})
    return Firewall(ports=ports, peers=peers, further=further, chosen_ports=own if host.partners else None)


def firewall_problems(host: HostPlan, snapshot: Snapshot) -> Iterator[PlanProblem]:
    if host.firewall and not snapshot.root:
        yield PlanProblem(
            "host.firewall", "peer_firewall needs root", 'Log in as root or set "_sudo": True, or remove it.'
        )
    elif host.firewall and not snapshot.nftables:
        yield PlanProblem(
            "host.firewall", "peer_firewall needs nft, which the host lacks", "Install its nftables package."
        )


def shuts_out(theirs: HostPlan, client: HostPlan) -> bool:
    """Whether the firewall that a host has now would reject that caller."""
    wall, source = theirs.snapshot and theirs.snapshot.firewall, source_of(client)
    if not wall or not source or theirs is client:
        return False
    networks = map(ipaddress.ip_network, [*wall.peers.values(), *wall.further])
    return not any(ipaddress.ip_address(source) in network for network in networks)
