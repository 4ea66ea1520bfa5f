"""Reaching the host, and its ports."""

from collections.abc import Iterator
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from gpufleet.agent.core.common import mask_credentials
from gpufleet.agent.core.drift import PROXY_VARIABLES
from gpufleet.plan.refusals import port_problems
from gpufleet.services.base import ANSWERS, PlannedService, Service
from gpufleet.settings import is_wildcard
from gpufleet.validation import Finding, Host, check, fail, ok, skip, unknown, warn


@check("host.reachable")
def answers(host: Host) -> Iterator[Finding]:
    """The host answers within the deadline."""
    yield ok(f"the host answers, as {host.snapshot.login}")


@check("host.address", reads=["addresses"])
def address_is_its_own(host: Host) -> Iterator[Finding]:
    """The host can bind its address and those that its services listen on, and peers can call them."""
    found = host.snapshot.addresses
    # Behind NAT, an unmanaged service may well be called at an address that is not the host's.
    if errors := [one.error for one in found.values() if one.error]:
        yield warn("; ".join(errors), fix="Unless it is behind NAT, give one that `ip address` shows on the host.")
    elif own := [name for name in found if not is_wildcard(name)] or list(filter(None, [host.plan.address])):
        yield ok(f"the host can listen on {', '.join(own)}")
    elif found:
        yield ok("the host can listen on all its addresses")
    else:
        yield ok("only loopback is used")


@check("host.ports", services=[Service], reads=["listeners", "services"])
def ports_are_ours(host: Host, service: PlannedService) -> Iterator[Finding]:
    """A service's ports are free or its own.

    A web UI or API that answers beyond loopback with no login is a warning.
    """
    problems = list(port_problems(service, host.snapshot)) if service.managed else []
    answer = host.result_or_none(service, ANSWERS)
    status = answer.get("status") if answer else None
    walled = host.snapshot.firewall and service.port in host.snapshot.firewall.ports
    if problems:
        yield from (fail(problem.message, problem.fix) for problem in problems)
    elif (
        service.listener
        and status
        and not walled
        and (auth_warning := service.spec.auth_warning(service.listener, status))
    ):
        yield warn(
            f"{service.name}: {auth_warning}", fix="Keep it on loopback and use an SSH tunnel, or require a login."
        )
    elif service.managed:
        yield ok(f"{service.name}: no other program has port {', '.join(map(str, sorted(service.ports.values())))}")
    else:
        yield skip(f"{service.name}: gpufleet does not know which process is meant to hold its port")


def _is_exempt(address: str, no_proxy: str) -> bool:
    """Subnets do not count: of the clients that FastChat uses, only requests understands them."""
    return bool(no_proxy and proxy_bypass_environment(address, {"no": no_proxy}))


@check("host.proxy", services=[Service], reads=["listeners", "services"])
def no_proxy_between_peers(host: Host, service: PlannedService) -> Iterator[Finding]:
    """No proxy catches a service's calls within the fleet.

    A harmless one that is not the inventory's is a warning.
    """
    seen = host.snapshot.services.get(service.name)
    process = seen if service.managed else service.listener
    if process is None or process.env is None:
        running = service.listener is not None
        reason = "its environment cannot be read" if running else "it is not running"
        yield (
            unknown(f"{service.name}: {reason}", fix="Validate as root.")
            if running
            else skip(f"{service.name}: {reason}")
        )
        return
    env = process.env
    name = next((name for name in PROXY_VARIABLES if env.get(name)), None)
    if name is None:
        yield ok(f"{service.name}: it has no proxy")
        return
    proxy = f"{name}={mask_credentials(env[name])}"
    origin = f"Take it out of {', '.join(seen.overrides)}" if seen and seen.overrides else f"Unset {name} for it"
    fix = f"{origin}, or add each peer's address to its no_proxy. Then: {host.restart(service)}"
    no_proxy = env.get("no_proxy", env.get("NO_PROXY", ""))
    caught = [peer for peer in service.upstreams if peer.address and not _is_exempt(peer.address, no_proxy)]
    if caught:
        yield fail(f"{service.name}: {proxy} catches its calls to {caught[0].label} at {caught[0].url}", fix=fix)
    elif service.managed and name not in service.spec.env:
        yield warn(
            f"{service.name}: it runs with {proxy}, which is not the inventory's; no_proxy exempts its peers", fix=fix
        )
    else:
        yield ok(f"{service.name}: {proxy} catches no call within the fleet")
