"""The host's disk, memory and limits."""

from collections.abc import Iterator

from gpufleet.agent.core.common import human_size
from gpufleet.plan.changes import Changes
from gpufleet.services.base import PlannedService, Service
from gpufleet.snapshot.hardware import Limits
from gpufleet.validation import Finding, Host, Measurement, check, fail, ok, skip, unknown, warn

GB = 10**9


@check("host.disk", reads=["disks"])
def has_room(host: Host) -> Iterator[Finding]:
    """There is room to run, and to install what is planned.

    It looks at the prefix and at `models_dir`.
    """
    changes = Changes.of(host.plan, host.workspace)
    least, spare = host.thresholds.disk_fail_gb * GB, host.thresholds.disk_warn_gb * GB
    prefix_device = host.snapshot.disks[0].device
    for disk in host.snapshot.distinct_disks:
        needed = changes.disk_needed if changes and disk.device == prefix_device else 0
        free = f"{human_size(disk.free)} is free in {disk.path}"
        found = [Measurement("free", disk.free, "bytes", {"path": disk.path})]
        if disk.free < max(needed, least):
            wanted = human_size(max(needed, least))
            fix = "Free some disk, or choose another prefix or models_dir."
            yield fail(f"{free}, and {wanted} is needed", fix, measurements=found)
        elif disk.free < needed + spare:
            yield warn(f"only {free}", "Free some disk.", measurements=found)
        else:
            yield ok(free, measurements=found)


@check("host.memory", reads=["resources", "listeners"])
def has_memory(host: Host) -> Iterator[Finding]:
    """There is RAM to run, and to load the models that wait to run on the CPU.

    In a container, its own limit counts.
    """
    assert host.snapshot.resources
    memory, fix = host.snapshot.resources.memory, "Stop other programs, serve smaller models, or add memory."
    waiting = [one for one in host.plan.services if not one.listener and not host.plan.on_gpus]
    weights = sum(size.stored for service in waiting for size in service.sizes.values())
    free = f"{human_size(memory.available)} of {human_size(memory.total)} is available"
    found = [Measurement("available", memory.available, "bytes"), Measurement("total", memory.total, "bytes")]
    if memory.available < weights:
        yield fail(f"{free}, and the weights that are yet to load have {human_size(weights)}", fix, measurements=found)
    elif memory.available < host.thresholds.memory_fail_gb * GB:
        yield fail(f"only {free}", fix, measurements=found)
    elif memory.available < host.thresholds.memory_warn_gb * GB:
        yield warn(f"only {free}", fix, measurements=found)
    else:
        yield ok(free, measurements=found)


@check("host.shm", reads=["resources"])
def has_shared_memory(host: Host) -> Iterator[Finding]:
    """/dev/shm has room.

    NCCL needs it between the GPUs of a host. With one GPU or none, too little is a warning.
    """
    assert host.snapshot.resources
    shm, needed = host.snapshot.resources.shm, host.thresholds.shm_gb * GB
    has = f"/dev/shm has {human_size(shm.available)} free of {human_size(shm.total)}" if shm else "there is no /dev/shm"
    if (shm.available if shm else 0) >= needed or (shm and not shm.total):  # a tmpfs without a limit shows 0
        yield ok(has)
    else:
        several = host.plan.on_gpus and len(host.plan.own_gpus) > 1
        fix = "Delete what dead programs left there, or enlarge it: mount -o remount,size=50% /dev/shm, or --shm-size."
        yield (fail if several else warn)(f"{has}, and NCCL and data loaders need {human_size(needed)}", fix)


def _judge_limits(host: Host, whose: str, limits: Limits) -> Finding:
    wanted, resources = host.thresholds, host.snapshot.resources
    fix = "Raise it: Limit... in a systemd unit, /etc/security/limits.d for a login, or --ulimit for a container."
    if limits.files is not None and limits.files < wanted.open_files:
        return fail(f"{whose} may open only {limits.files} files", fix)
    if limits.processes and limits.processes < wanted.processes:  # HAProxy lowers its own to 0, once it has its threads
        return warn(f"{whose} may have only {limits.processes} processes and threads", fix)
    locked = limits.locked_memory
    if (
        resources
        and resources.infiniband
        and host.plan.on_gpus
        and locked is not None
        and locked < wanted.locked_memory_gb * GB
    ):
        return warn(f"{whose} may lock only {human_size(locked)}, too little for NCCL over InfiniBand", fix)
    if limits.files and limits.files_open > wanted.open_files_warn_share * limits.files:
        return warn(f"{whose} has {limits.files_open} of at most {limits.files} files open", fix)
    return ok(f"{whose} may open {limits.files or 'any number of'} files")


@check("host.limits", services=[Service], reads=["listeners", "resources"])
def limits_suffice(host: Host, service: PlannedService) -> Iterator[Finding]:
    """Each running service's ulimits suffice or, on a host without services, those of a login."""
    if service.listener is None:
        yield skip(f"{service.name}: it is not running")
    elif service.listener.limits is None:
        yield unknown(f"{service.name}: its process cannot be read", fix="Validate as root, or as its user.")
    else:
        yield _judge_limits(host, service.name, service.listener.limits)


@limits_suffice.and_on_host
def login_limits_suffice(host: Host) -> Iterator[Finding]:
    limits = host.snapshot.resources.login_limits if host.snapshot.resources else None
    if not host.plan.services:
        yield (
            _judge_limits(host, host.snapshot.login, limits) if limits else unknown("the login's limits cannot be read")
        )
