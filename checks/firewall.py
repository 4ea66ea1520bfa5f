"""Who can reach the ports that have no authentication."""

from collections.abc import Iterator

from gpufleet.plan.firewall import firewall_problems
from gpufleet.settings import is_loopback
from gpufleet.validation import Finding, Host, blocked, check, fail, ok, skip, warn
from gpufleet.validation.findings import Repair


def _listed(ports: list[int]) -> str:
    return f"port {', '.join(map(str, ports))}"


@check("host.firewall", reads=["listeners", "firewall"])
def only_peers_get_in(host: Host) -> Iterator[Finding]:
    """Ports without authentication are open only to the host's peers.

    Without `peer_firewall` it warns of those that listen beyond loopback. It does not read other firewalls.
    """
    wanted, found = host.plan.firewall, host.snapshot.firewall
    ports = {port for service in host.plan.services for port in service.spec.unauthenticated_ports(service)}
    ports -= {service.port for service in host.plan.services if service.spec.listen_address()}  # see host.ports
    exposed = sorted(
        {one.port for one in host.snapshot.listeners if one.port in ports and not is_loopback(one.address)}
    )
    if problem := next(firewall_problems(host.plan, host.snapshot), None):
        yield fail(problem.message, problem.fix)
    elif host.snapshot.state.damaged("firewall") and (cause := host.fault(host.name, "host.state")):
        yield blocked(cause)
    elif wanted and wanted == found:
        yield ok(f"{_listed(wanted.ports)}: open only to {', '.join([*wanted.peers, *wanted.further]) or 'the host'}")
    elif wanted and found:
        if found.intact:
            yield fail("the host's firewall has other ports or peers than the inventory", host.deploy_again())
        else:
            message = f"its firewall was changed or removed, so {_listed(wanted.ports)} may be open to anyone"
            yield fail(message, host.deploy_again()).with_repair(Repair("restore"))
    elif exposed:
        close = 'Set "peer_firewall": True and deploy.' if host.settings.managed else "Close it to all but the fleet."
        yield warn(
            f"{_listed(exposed)}: no authentication, and open to whoever reaches the host",
            host.deploy_again() if wanted else f"{close} If another firewall does so, add this check to ignore_checks.",
        )
    else:
        yield skip("no port without authentication listens beyond loopback")
