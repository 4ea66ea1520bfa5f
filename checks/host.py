"""The host itself."""

from collections.abc import Iterator
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from gpufleet.agent.common import human_size, mask_credentials
from gpufleet.agent.drift import PROXY_VARIABLES
from gpufleet.plan.changes import Changes, port_problems
from gpufleet.services.base import Placed, Service
from gpufleet.validation import Finding, Host, check, fail, ok, skip, unknown, warn

# TorchServe unpacks every model at each start, and logs need room too.
DISK_FAILS_BELOW = 10**9
DISK_WARNS_BELOW = 5 * 10**9


@check("host.reachable")
def answers(host: Host) -> Iterator[Finding]:
    """The host answers within the deadline."""
    yield ok(f"it answers, as {host.snapshot.login}")


@check("host.disk", reads=["disks"])
def has_room(host: Host) -> Iterator[Finding]:
    """There is room to run, and to install what is planned."""
    changes = Changes.of(host.plan, host.workspace)
    prefix_device = host.snapshot.disks[0].device
    for disk in {disk.device: disk for disk in reversed(host.snapshot.disks)}.values():
        needed = changes.disk_needed if changes and disk.device == prefix_device else 0
        free = f"{human_size(disk.free)} is free in {disk.path}"
        if disk.free < max(needed, DISK_FAILS_BELOW):
            wanted = human_size(max(needed, DISK_FAILS_BELOW))
            yield fail(f"{free}, and {wanted} is needed", fix="Free some disk, or choose another prefix or models_dir.")
        elif disk.free < needed + DISK_WARNS_BELOW:
            yield warn(f"only {free}", fix="Free some disk.")
        else:
            yield ok(free)


@check("host.ports", services=[Service], reads=["listeners", "services"])
def ports_are_ours(host: Host, service: Placed) -> Iterator[Finding]:
    """A service's ports are free or its own."""
    problems = list(port_problems(service, host.snapshot)) if service.managed else []
    status = (host.tried(service, "answers") or {}).get("status")
    if problems:
        yield from (fail(problem.message, problem.fix) for problem in problems)
    elif service.listener and status and (exposure := service.spec.exposure(service.listener, status)):
        yield warn(f"{service.name}: {exposure}", fix="Keep it on loopback and use an SSH tunnel, or require a login.")
    elif service.managed:
        yield ok(f"{service.name}: no other program has port {', '.join(map(str, sorted(service.ports.values())))}")
    else:
        yield skip(f"{service.name}: gpufleet does not know which process is meant to hold its port")


def _is_exempt(address: str, no_proxy: str) -> bool:
    """Subnets do not count: of the clients that FastChat uses, only requests understands them."""
    return bool(no_proxy and proxy_bypass_environment(address, {"no": no_proxy}))


@check("host.proxy", services=[Service], reads=["listeners", "services"])
def no_proxy_between_peers(host: Host, service: Placed) -> Iterator[Finding]:
    """No proxy catches a service's calls within the fleet."""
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
    caught = [peer for peer in service.callees if peer.address and not _is_exempt(peer.address, no_proxy)]
    if caught:
        yield fail(f"{service.name}: {proxy} catches its calls to {caught[0].label} at {caught[0].url}", fix=fix)
    elif service.managed and name not in service.spec.env:
        yield warn(
            f"{service.name}: it runs with {proxy}, which is not the inventory's; no_proxy exempts its peers", fix=fix
        )
    else:
        yield ok(f"{service.name}: {proxy} catches no call within the fleet")
