"""A host's services as processes, and the release that holds them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gpufleet.agent.core.disk import digest_of
from gpufleet.agent.core.layout import SERVICE_VARIABLE
from gpufleet.agent.protocol.releases import Release, ServiceEntry
from gpufleet.errors import PlanProblem
from gpufleet.plan.model import HostPlan, StackPlan
from gpufleet.services.base import LOOPBACK, PlannedService, Process, gpu_variables, launcher
from gpufleet.services.rendering import render
from gpufleet.services.spans import as_member
from gpufleet.snapshot.host import Snapshot

AWAIT_GPUS = "await_gpus.py"


def choose_manager(plan: HostPlan, snapshot: Snapshot) -> str:
    wanted = plan.host.settings.service_manager
    return wanted if wanted != "auto" else "systemd" if snapshot.systemd and snapshot.root else "supervisor"


def privilege_problems(plan: HostPlan, snapshot: Snapshot) -> Iterator[PlanProblem]:
    become_root = 'Log in as root or set "_sudo": True, or remove'
    if plan.host.settings.service_manager == "systemd" and not snapshot.systemd:
        yield PlanProblem("service.config", "the host does not run systemd", 'Set "service_manager": "supervisor".')
    elif plan.host.settings.service_manager == "systemd" and not snapshot.root:
        yield PlanProblem("service.config", "systemd units need root", f"{become_root} service_manager.")
    if not snapshot.root and snapshot.layout.user != snapshot.login:
        message = f"{snapshot.login} cannot run services as {snapshot.layout.user}"
        yield PlanProblem("service.config", message, f"{become_root} user.")


def _no_proxy(service: PlannedService) -> dict[str, str]:
    """Naming peers would restart the controller for each new worker, so it is done only beside a user's proxy."""
    own = service.spec.env
    exceptions = "*"
    if service.spec.has_proxy:
        peers = sorted({peer.address for peer in [service, *service.upstreams] if peer.address})
        given = [own.get("no_proxy"), own.get("NO_PROXY")]
        exceptions = ",".join(dict.fromkeys(filter(None, [*given, "localhost", LOOPBACK, *peers])))
    return {"no_proxy": exceptions, "NO_PROXY": exceptions}


def _own_process(service: PlannedService, stack: StackPlan, earlier: Process | None = None) -> Process:
    own = earlier or service.spec.process(service)
    env = {
        **stack.environment(service.stack, service.work),
        SERVICE_VARIABLE: str(service.work),
        **own.env,
        **service.spec.env,
        **_no_proxy(service),
    }
    return replace(own, command=[*own.command, *service.spec.args], env=env)


def process_of(service: PlannedService, plan: HostPlan) -> Process:
    stack = plan.stacks[service.stack.name]
    own = _own_process(service, stack)
    if service.members:
        hosts = plan.partners | {service.host: plan}
        theirs = [_own_process(one, its) for one in service.members if (its := hosts[one.host].stack_of(one))]
        own = as_member(service, own, digest_of([[one.command, one.env, one.files] for one in theirs]))
    if not service.gpus:
        return own
    # Half, so that a deploy sees it end with the cause before its own wait is over.
    wait = [
        "--seconds",
        str(max(1, service.spec.start_timeout // 2)),
        "--cuda",
        (stack.lock.cuda or "0").partition(".")[0],
    ]
    wait += ["--gpus", ",".join(gpu.uuid for gpu in service.gpus)]
    wait += ["--ids", ",".join(str(gpu.index) for gpu in service.gpus)] * own.by_index
    command = [f"{service.stack}/bin/python", f"{service.files}/{AWAIT_GPUS}", *wait, "--", *own.command]
    return replace(own, command=command, files=own.files | {AWAIT_GPUS: launcher(AWAIT_GPUS)})


def entries_without_wait(plan: HostPlan, manager: str) -> Iterator[ServiceEntry]:
    """As versions of gpufleet with no wait for CUDA wrote them, for the services that still run so."""
    assert plan.snapshot
    for service in plan.services:
        seen = plan.snapshot.services.get(service.name)
        if not seen or AWAIT_GPUS in seen.files:
            continue
        if (earlier := service.spec.earlier_process(service, seen.files)) or service.gpus:
            own = _own_process(service, plan.stacks[service.stack.name], earlier)
            indexes = {} if own.by_index else gpu_variables(service.gpus, by_index=True)
            yield _entry(plan, service, replace(own, env=own.env | indexes), manager)


def _entry(plan: HostPlan, service: PlannedService, process: Process | None, manager: str) -> ServiceEntry:
    assert process and plan.snapshot
    if manager == "systemd":
        files = process.files
        definition = render("systemd.service", service=service, process=process, awaits_gpus=AWAIT_GPUS in files)
    else:
        files = process.files | {"start.sh": render("start.sh", process=process)}
        definition = render("supervisor.conf", service=service, switch_user=plan.snapshot.root)
    fixed = service.spec.fixed_ports()
    wanted = {key: port for key, port in service.spec.wanted_ports().items() if key not in fixed}
    limit = service.memory_limit
    entry: ServiceEntry = {
        "name": service.name,
        "kind": service.spec.kind,
        "manager": manager,
        "digest": digest_of([definition, files]),
        "definition": definition,
        "files": files,
        "env": process.env,
        "gpus": [gpu.uuid for gpu in service.gpus],
        "memory_limit": {"basis": limit.basis, "mib": limit.mib} if limit else None,
        "allotted_ports": {key: [port, service.ports[key]] for key, port in wanted.items()},
    }
    if service.gpus:
        entry["gpu_indexes"] = [gpu.index for gpu in service.gpus]
    if plan.stack_of(service) is not plan.stack:
        entry["stack"] = service.stack.name
    if process.reload:
        entry["files"] = files | process.reload.files
        entry["reload"] = {"files": sorted(process.reload.files), "command": list(process.reload.command)}
        if process.reload.secrets:
            entry["reload"]["secrets"] = list(process.reload.secrets)
        if process.reload.update:
            entry["reload"]["update"] = list(process.reload.update)
    if made := service.spec.made_secrets(service):
        entry["made_secrets"] = made
    if endpoint := service.spec.endpoint(service):
        entry["endpoint"] = endpoint
    return entry


def _programs(plan: HostPlan, stack: StackPlan, snapshot: Snapshot) -> dict[str, str]:
    """Write the wrappers for users' own programs. They go through `current`, so hosts with one prefix agree."""
    env = stack.environment(snapshot.layout.current / "stack", Path("/"))
    fixed = {name: value for name, value in env.items() if name not in ("HOME", "LANG", "PATH", "TORCH_EXTENSIONS_DIR")}
    return {
        "run": render(
            "run.sh", current=snapshot.layout.current, stack=stack.id, env=fixed, defaults=plan.collective_env
        ),
        "python": f'#!/bin/sh\nexec {snapshot.layout.current}/run python "$@"\n',
    }


def make_release(plan: HostPlan, services: list[PlannedService], manager: str) -> Release:
    stack, snapshot = plan.stack, plan.snapshot
    assert snapshot
    release: Release = {
        "id": "",
        "stack": stack.id if stack else None,
        "cards": sorted(gpu.uuid for gpu in plan.own_gpus if not gpu.error),
        "programs": _programs(plan, stack, snapshot) if stack else {},
        # With these, a host can still be planned while a peer does not answer.
        "addresses": {
            peer.host: peer.address
            for service in services
            for peer in service.spec.addressed(service.upstreams)
            if peer.host != service.host and peer.address
        },
        "services": [_entry(plan, service, service.process, manager) for service in services],
    }
    # Left out where they say nothing, so that such a release keeps its id and its format.
    if list(plan.stacks) != [release["stack"]]:
        release["stacks"] = sorted(plan.stacks)
    if plan.tools and plan.tools.id in plan.stacks:
        release["tools"] = plan.tools.id
    return release | {"id": digest_of({key: value for key, value in release.items() if key != "id"})}
