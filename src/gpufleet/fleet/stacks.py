"""Which stacks the inventory lets a host and its services have. The plan chooses among them by the hardware."""

from collections.abc import Iterator, Mapping

from packaging.version import Version

from gpufleet.errors import suggest
from gpufleet.fleet.host import FleetHost, InventoryIssue
from gpufleet.fleet.service_keys import SERVE
from gpufleet.services.base import Service
from gpufleet.stacks.lock import Lockfile

AUTO = "auto"
Locks = Mapping[str, Lockfile]


def _automatic(locks: Locks) -> list[Lockfile]:
    """List the stacks that "auto" may choose, the newest CUDA first."""
    return sorted(
        (one for one in locks.values() if one.automatic), key=lambda one: Version(one.cuda or "0"), reverse=True
    )


def general_locks(locks: Locks) -> list[Lockfile]:
    """List the stacks that "auto" may give a host, best first."""
    return [lock for lock in _automatic(locks) if lock.is_general]


def host_locks(locks: Locks, host: FleetHost) -> list[Lockfile]:
    """List the candidates for a host's own stack, best first. There are none if it needs no such stack."""
    if not host.has_host_stack:
        return []
    return general_locks(locks) if host.settings.stack == AUTO else [locks[host.settings.stack]]


def wants_gpus(host: FleetHost, spec: Service) -> bool:
    return host.settings.device != "cpu" and bool(spec.gpu_request().count)


def kind_locks(locks: Locks, kind: str, on_gpus: bool) -> list[Lockfile]:
    """List a kind's automatic stacks, best first. Without GPUs, a stack without CUDA spares gigabytes."""
    able = [lock for lock in _automatic(locks) if kind in lock.runnable_kinds]
    return [lock for lock in able if bool(lock.cuda) == on_gpus] or able


def service_locks(locks: Locks, spec: Service, on_gpus: bool) -> list[Lockfile]:
    """List the candidates for a service that does not follow its host, best first."""
    return kind_locks(locks, spec.kind, on_gpus) if spec.stack in (None, AUTO) else [locks[spec.stack or AUTO]]


def under_classic_key(place: str) -> bool:
    return not place.startswith(f"{SERVE}[")


def followers(locks: Locks, host: FleetHost) -> dict[str, Service]:
    """Return the services that take the lock of the host's own stack, by their place in the inventory.

    One under `serve` does, unless its kind has a stack that is made for it.
    """
    own = host_locks(locks, host)

    def follows(place: str, spec: Service) -> bool:
        if under_classic_key(place):
            return True
        special = any(not lock.is_general for lock in kind_locks(locks, spec.kind, wants_gpus(host, spec)))
        return spec.kind in own[0].runnable_kinds and not (special and own[0].is_general)

    return {place: spec for place, spec in host.services.items() if own and not spec.stack and follows(place, spec)}


def _for_services(locks: Locks) -> list[str]:
    return [name for name, lock in locks.items() if lock.runnable_kinds]


def _unknown_names(locks: Locks, host: FleetHost) -> Iterator[InventoryIssue]:
    named = {"stack": host.settings.stack} | {f"{place}.stack": spec.stack for place, spec in host.services.items()}
    for key, name in named.items():
        if name is not None and name not in (AUTO, *locks):
            yield InventoryIssue(
                host.name, key, f"unknown stack {name!r}", suggest(name, [AUTO, *_for_services(locks)])
            )


def _unsuited(locks: Locks, host: FleetHost) -> Iterator[InventoryIssue]:
    own, following = host_locks(locks, host), followers(locks, host)
    if host.has_host_stack and not own:
        yield InventoryIssue(
            host.name, "stack", "no stack is automatic", f"Name one: {', '.join(_for_services(locks))}."
        )
        return
    for place, spec in host.services.items():
        candidates = own if place in following else service_locks(locks, spec, wants_gpus(host, spec))
        if candidates and spec.kind in candidates[0].runnable_kinds:
            continue
        able = [name for name, lock in locks.items() if spec.kind in lock.runnable_kinds]
        fix = (
            f"Name one that does: {', '.join(able)}."
            if able
            else f'Write stacks/NAME.toml with kinds = ["{spec.kind}"], and run `invoke lock --stack NAME`.'
        )
        if candidates:
            message = f"the stack {candidates[0].name} does not run {spec.kind}, the kind of {spec.name}"
        else:
            message = f"no automatic stack runs {spec.kind}, the kind of {spec.name}"
        yield InventoryIssue(host.name, "stack" if place in following else f"{place}.stack", message, fix)


def _unknown_ops(locks: Locks, host: FleetHost) -> Iterator[InventoryIssue]:
    device = host.settings.device
    own = (lock for spec in host.services.values() for lock in service_locks(locks, spec, wants_gpus(host, spec)))
    tables = [lock.deepspeed_ops for lock in host_locks(locks, host) or own if lock.deepspeed_ops]
    ops = {op for table in tables for op in [*table["cpu"], *table["cuda"] * (device != "cpu")]}
    for op in (op for op in host.settings.deepspeed_ops or [] if op not in ops):
        if tables:
            yield InventoryIssue(host.name, "deepspeed_ops", f"no op {op!r} for device {device!r}", suggest(op, ops))
        else:
            fix = 'Remove it, or give the host a "stack" that has, such as "auto".'
            yield InventoryIssue(
                host.name, "deepspeed_ops", f"{op} needs DeepSpeed, and the host's stacks have none", fix
            )


def stack_issues(locks: Locks, host: FleetHost) -> list[InventoryIssue]:
    """Find what is wrong with the stacks and ops that a host and its services name."""
    if unknown := list(_unknown_names(locks, host)):
        return unknown
    return [*_unsuited(locks, host), *(_unknown_ops(locks, host) if host.settings.deepspeed_ops else ())]
