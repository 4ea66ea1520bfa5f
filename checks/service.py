"""Every service, whatever its kind."""

from collections.abc import Iterator

from gpufleet.agent.core.drift import changed_settings, changed_variables
from gpufleet.plan.mistaken_keys import mistaken_keys
from gpufleet.services.base import ANSWERS, PlannedService, Service
from gpufleet.validation import Finding, Host, blocked, check, fail, ok, skip, unknown, warn
from gpufleet.validation.findings import Repair
from gpufleet.validation.registry import PLAN

CRASH_LOOP_EXITS = 3
SETTLED_SECONDS = 120
ON_GPU = ("driver.libraries", "driver.fabric-manager", "gpu.compute")


def _why_down(host: Host, service: PlannedService) -> Finding | None:
    seen = host.snapshot.services.get(service.name)
    answer = host.result_or_none(service, ANSWERS)
    log = f"See why: {host.read_log(service)}"
    if service.managed and seen is None:
        return fail(f"{service.name} is not installed", fix=host.deploy_again())
    if seen and len(seen.exits) >= CRASH_LOOP_EXITS and (seen.uptime or 0) < SETTLED_SECONDS:
        return fail(
            f"{service.name} keeps exiting: {len(seen.exits)} times lately, last with {seen.exits[-1]}", fix=log
        )
    if seen and seen.exits and not service.listener:
        return fail(f"{service.name} died ({seen.exits[-1]}) and is being restarted", fix=log)
    if not service.listener and host.plan.is_undeployed(service):
        message = f"{service.name} runs with earlier settings, and does not listen on port {service.port}"
        return fail(message, fix=host.deploy_again())
    if not service.listener:
        since = f", {seen.uptime:.0f} s after its start" if seen and seen.uptime is not None else ""
        return fail(f"{service.name} does not listen on port {service.port}{since}", fix=log)
    if answer and answer["error"]:
        return host.wedged(service, f"{service.name} does not answer: {answer['error']}")
    return None


def _fault_of_follower(host: Host, service: PlannedService) -> Finding | None:
    """A head stops its engine while a follower is away."""
    followers = service.members[1:] if service.members[:1] == [service] else []
    return next(filter(None, (host.fault(one, "service.running") for one in followers)), None)


def _why_withdrawn(host: Host, service: PlannedService) -> Finding:
    out = f"{service.name} was taken out of traffic ({host.snapshot.withdrawn[service.name].reason})"
    if service.name not in host.plan.unwell:
        return fail(f"{out}, and its GPUs are well again", host.restart(service))
    causes = (
        host.fault(one.host, "gpu.health", "gpu.count", "driver.fabric-manager") for one in service.members or [service]
    )
    cause = next(filter(None, causes), None)
    fix = "Mend the GPU. If it was replaced, deploy."
    return blocked(cause) if cause else fail(f"{out}, and stays out: {host.plan.unwell[service.name]}", fix)


@check(
    "service.running",
    reads_log=True,
    services=[Service],
    needs=["host.ports", "host.proxy"],
    reads=["listeners", "services"],
)
def is_up(host: Host, service: PlannedService) -> Iterator[Finding]:
    """The service is up, and not crash-looping.

    A death in the last ten minutes is a warning. One that [healing](watch.md#healing) has stopped rests on the fault of
    its GPU.
    """
    seen = host.snapshot.services.get(service.name)
    if service.name in host.snapshot.withdrawn:
        yield _why_withdrawn(host, service)
    elif seen and seen.state == "stopped":
        yield fail(f"{service.name} is stopped", fix=host.restart(service))
    elif down := _why_down(host, service):
        cause = host.fault(service, "stack.packages", "model.files", "host.memory", *service.spec.start_needs)
        cause = cause or _fault_of_follower(host, service)
        cause = (
            cause
            or host.gpu_fault(service)
            or (host.fault(service, *ON_GPU) if service.spec.gpu_request().count else None)
        )
        if any(lock.path.startswith(f"{service.work}/") for lock in host.snapshot.build_locks.locks):
            cause = cause or host.fault(service, "extensions.locks")
        yield blocked(cause) if cause else down
    elif seen and seen.exits:
        message = f"{service.name} runs again, but it died in the last ten minutes ({seen.exits[-1]})"
        yield warn(message, fix=f"See why: {host.read_log(service)}")
    else:
        yield ok(f"{service.name} listens on port {service.port}" + (f", under {seen.manager}" if seen else ""))


@check("service.config", services=[Service], needs=[PLAN, "service.running"], reads=["services", "release"])
def runs_as_planned(host: Host, service: PlannedService) -> Iterator[Finding]:
    """The service runs with the planned settings.

    That is its unit, files, environment and secrets. No service is left that the inventory lacks. A secret that the
    control machine lacks makes it unknown. The launcher of another version of gpufleet is a warning, and so is an
    inventory key that looks like services but is not read.
    """
    wanted, seen = host.plan.as_launched(service), host.snapshot.services.get(service.name)
    if wanted is None or seen is None:
        yield skip(f"{service.name}: gpufleet has no settings for it")
    elif reasons := changed_settings(wanted, seen.to_json()):
        # A new stack or model, or a peer's bad address, changes the command too.
        peers = service.spec.depends_on(service.upstreams)
        causes = [
            host.fault(service, "extensions.abi", "model.files", "gpu.count", "gpu.health"),
            *(host.fault(peer, PLAN) for peer in peers),
        ]
        cause = next(filter(None, causes), None) if host.plan.is_undeployed(service) else None
        finding = fail(f"{service.name}: {'; '.join(reasons)}", fix=host.deploy_again()).with_repair(Repair("restore"))
        yield blocked(cause) if cause else finding
    elif seen.overrides:
        fix = f"Move what it sets into the inventory and delete it. Then: {host.restart(service)}"
        if changed := changed_variables(wanted, seen.to_json()):
            yield fail(f"{service.name}: {', '.join(seen.overrides)} changes its {', '.join(changed)}", fix)
        else:
            yield warn(f"{service.name}: {', '.join(seen.overrides)} overrides its unit", fix)
    elif absent := sorted(service.spec.secrets().keys() - set(seen.compared_secrets)):
        message = f"{service.name} runs as planned, but its {absent[0]} cannot be read on this machine to compare"
        yield unknown(message, fix="Provide the secret, as for a deploy.")
    elif wanted != host.plan.released(service):
        message = f"{service.name} runs with the planned settings, and the launcher of another version of gpufleet"
        yield warn(message, fix=host.deploy_again())
    else:
        yield ok(f"{service.name} runs with the planned settings")


@runs_as_planned.and_on_host
def nothing_else_runs(host: Host) -> Iterator[Finding]:
    extra = sorted(host.snapshot.services.keys() - {service.name for service in host.plan.services})
    mistaken = list(mistaken_keys(host.plan.host, extra))
    yield from (warn(problem.message, problem.fix) for problem, stops in mistaken if not stops)
    fix = next((f"{problem.message}. {problem.fix}" for problem, stops in mistaken if stops), host.deploy_again())
    for name in extra:
        yield fail(f"{name} is installed, but {host.plan.why_not_planned(name)}", fix=fix)
