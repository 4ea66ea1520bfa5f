"""bundle: gather packages and models for hosts without internet."""

from collections import defaultdict
from collections.abc import Iterator

from gpufleet.cli.context import Context
from gpufleet.errors import UsageError, suggest
from gpufleet.fleet.fleet import Fleet
from gpufleet.fleet.host import FleetHost
from gpufleet.fleet.stacks import AUTO, followers, host_locks, service_locks, wants_gpus
from gpufleet.plan.ops import Needs
from gpufleet.settings import in_workspace
from gpufleet.stacks.bundle import Bundle
from gpufleet.stacks.lock import Lockfile, tools_lock

DEFAULT_FOLDER = "bundle"


def _locks(fleet: Fleet, host: FleetHost, asked: list[str]) -> Iterator[Lockfile]:
    """Yield the stacks to gather for a host. The host is not asked: the machine with internet may not reach it."""
    following, own = followers(fleet.locks, host), host_locks(fleet.locks, host)
    if own and host.settings.stack == AUTO:
        own = [fleet.locks[name] for name in asked if fleet.locks[name].is_general] or own[:1]
    yield from (lock.with_extras(Needs.of(*following.values()).extras) for lock in own)
    for spec in (spec for place, spec in host.services.items() if place not in following):
        wanted = wants_gpus(host, spec)
        best = service_locks(fleet.locks, spec, wanted)
        # With "device": "auto" it may end up on the CPU.
        able = [*best, *service_locks(fleet.locks, spec, on_gpus=False)]
        chosen = [lock for lock in able if lock.name in asked] or best[:1]
        yield from (lock.with_extras(Needs.of(spec).extras) for lock in chosen)
    if host.services and host.settings.service_manager != "systemd":
        yield tools_lock(fleet.locks)


def _has_choice(fleet: Fleet, host: FleetHost) -> bool:
    following = followers(fleet.locks, host)
    others = (spec for place, spec in host.services.items() if place not in following)
    return bool(host_locks(fleet.locks, host)[1:]) or any(
        service_locks(fleet.locks, spec, wants_gpus(host, spec))[1:] for spec in others
    )


def bundle(inventory: str, limit: str | None, output: str | None, stack: str | None) -> int:
    context = Context(inventory, limit)
    fleet = context.fleet
    hosts = [fleet.hosts[name] for name in context.hosts if fleet.hosts[name].settings.managed]
    if not hosts:
        raise UsageError("there is nothing to gather: these hosts are unmanaged")
    asked = [name.strip() for name in stack.split(",")] if stack else []
    for name in set(asked) - set(fleet.locks):
        raise UsageError(f"there is no stack {name!r}\n  fix: {suggest(name, fleet.locks)}")
    offline = [host for host in hosts if host.settings.bundle]
    by_folder: dict[str, list[FleetHost]] = defaultdict(list)
    for host in hosts if output or not offline else offline:
        by_folder[output or host.settings.bundle or DEFAULT_FOLDER].append(host)

    for folder, served in by_folder.items():
        target = Bundle(in_workspace(context.workspace, folder))
        # Models first: a mistyped name should not cost the stack's download before it shows.
        models = {ref: host for host in served for spec in host.services.values() for ref in spec.model_refs()}
        for ref, host in models.items():
            if ref.from_hub:
                target.add_model(ref, fleet.hub_env(host))
        for lock in {lock.digest: lock for host in served for lock in _locks(fleet, host, asked)}.values():
            target.add_stack(lock)
        unset = any(host.settings.bundle != folder for host in served)
        print(
            f"{folder} is complete." + (f' Hosts install from it when they have "bundle": "{folder}".' if unset else "")
        )
    if not asked and any(_has_choice(fleet, host) for host in offline or hosts):
        print('For "auto" it has the newest stack. If `invoke plan` names an older one, add that with --stack.')
    return 0
