"""Which stacks a bundle needs, from the inventory alone."""

from collections.abc import Iterator

from gpufleet.fleet.fleet import Fleet
from gpufleet.fleet.host import FleetHost
from gpufleet.fleet.stacks import AUTO, followers, host_locks, service_locks, wants_gpus
from gpufleet.plan.ops import Needs
from gpufleet.stacks.lock import Lockfile, tools_lock


def locks_for(fleet: Fleet, host: FleetHost, asked: list[str]) -> Iterator[Lockfile]:
    """Yield the stacks to gather for a host. The host is not asked: the machine with internet may not reach it."""
    following, own = followers(fleet.locks, host), host_locks(fleet.locks, host)
    if own and host.settings.stack == AUTO:
        own = [fleet.locks[name] for name in asked if fleet.locks[name].is_general] or own[:1]
    yield from (lock.with_extras(Needs.of(*following.values()).extras) for lock in own)
    for spec in (spec for place, spec in host.services.items() if place not in following):
        wanted = wants_gpus(host, spec)
        best = service_locks(fleet.locks, spec, wanted)
        # With "device": "auto" it may end up on the CPU.
        able = {lock.name: lock for lock in [*best, *service_locks(fleet.locks, spec, on_gpus=False)]}
        chosen = [able[name] for name in asked if name in able] or best[:1]
        yield from (lock.with_extras(Needs.of(spec).extras) for lock in chosen)
    if host.services and host.settings.service_manager != "systemd":
        yield tools_lock(fleet.locks)


def has_choice(fleet: Fleet, host: FleetHost) -> bool:
    """Whether the host's hardware may call for another stack than the newest."""
    following = followers(fleet.locks, host)
    others = (spec for place, spec in host.services.items() if place not in following)
    return bool(host_locks(fleet.locks, host)[1:]) or any(
        service_locks(fleet.locks, spec, wants_gpus(host, spec))[1:] for spec in others
    )
