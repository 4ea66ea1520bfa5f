"""From the fleet and the snapshots to the plan."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from gpufleet.agent.core.layout import Layout
from gpufleet.errors import PlanProblem
from gpufleet.fleet.fleet import Fleet
from gpufleet.fleet.host import SET_ADDRESS, FleetHost
from gpufleet.plan.commits import pin_commits
from gpufleet.plan.firewall import plan_firewall
from gpufleet.plan.fit import fit_on, is_loaded, memory_limit
from gpufleet.plan.host_stacks import HostStacks
from gpufleet.plan.loading import judge_loading
from gpufleet.plan.model import HostPlan, Plan
from gpufleet.plan.occupancy import Occupancy
from gpufleet.plan.placement import place
from gpufleet.plan.ports import allot_ports
from gpufleet.plan.release import choose_manager, entries_without_wait, make_release, privilege_problems, process_of
from gpufleet.plan.tools import plan_tools
from gpufleet.services.base import LOOPBACK, DeclaredService, PlannedService
from gpufleet.settings import is_loopback, is_wildcard
from gpufleet.snapshot.hardware import numbered
from gpufleet.snapshot.host import Snapshot


def make_plan(fleet: Fleet, snapshots: Mapping[str, Snapshot], replicas: Mapping[str, Snapshot] = {}) -> Plan:
    """Every host gets a plan. One without a snapshot gets only its services' ports and addresses.

    `replicas` has the snapshots of further hosts, of which only the models' commits count.
    """
    remembered = {
        name: address
        for snapshot in snapshots.values()
        if snapshot.release
        for name, address in snapshot.release.addresses.items()
    }
    plan: Plan = {}
    placed: dict[DeclaredService, PlannedService] = {}
    for name, host in fleet.hosts.items():
        snapshot = snapshots.get(name)
        address = host.settings.address or (snapshot.ssh_address if snapshot else remembered.get(name))
        plan[name] = HostPlan(host, snapshot, address)
        ports = allot_ports(list(host.services.values()), snapshot if host.settings.managed else None)
        for declared in fleet.services[name]:
            placed[declared] = _locate(fleet, plan[name], declared, ports[declared.name])
            plan[name].services.append(placed[declared])
    for declared, service in placed.items():
        service.upstreams = [placed[upstream] for upstream in declared.upstreams]
        service.clients = [placed[client] for client in declared.clients]
    for host_plan in plan.values():
        if host_plan.snapshot and host_plan.host.deployed:
            _complete(fleet, host_plan, host_plan.snapshot)
            host_plan.firewall = plan_firewall(host_plan, host_plan.snapshot, plan)
        elif host_plan.snapshot and host_plan.on_gpus:
            host_plan.problems = place(Occupancy(host_plan))
    pin_commits(fleet, plan, {**replicas, **snapshots})
    return plan


def _ip_of(name: str, snapshot: Snapshot | None) -> str:
    found = snapshot.addresses.get(name) if snapshot else None
    return found.ip if found and found.ip else name


def _locate(fleet: Fleet, plan: HostPlan, declared: DeclaredService, ports: dict[str, int]) -> PlannedService:
    """A port binds loopback unless the inventory opens it or a peer needs it, and then only that address."""
    snapshot, listen = plan.snapshot, declared.spec.listen_address()
    called_from_afar = any(client.host != declared.host for client in declared.clients)
    address: str | None
    if listen:
        bind = _ip_of(listen, snapshot)
        address = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(bind, bind)
    elif called_from_afar:
        address, bind = plan.address, _ip_of(plan.address or "", snapshot)
    else:
        address = bind = LOOPBACK

    listeners = [found for found in (snapshot.listeners if snapshot else []) if found.port == ports["port"]]
    if declared.managed:
        listeners = [found for found in listeners if snapshot and snapshot.is_ours(found)]
    listener = min(listeners, key=lambda found: not found.overlaps(bind, found.port), default=None)
    if listener and not declared.managed and not called_from_afar and not is_wildcard(listener.address):
        address = listener.address
    return PlannedService(
        host=declared.host,
        spec=declared.spec,
        managed=declared.managed,
        workspace=fleet.workspace,
        layout=snapshot.layout if snapshot else Layout("", ""),
        ports=ports,
        bind=bind,
        address=address,
        sizes={model: snapshot.size_of(model) for model in declared.spec.model_refs()} if snapshot else {},
        examined=snapshot is not None,
        maintenance=plan.host.settings.maintenance,
        ignored=plan.host.settings.ignore_checks,
        listener=listener if address else None,
        foreign_ports={
            key: other.holder
            for key, port in ports.items()
            for other in (snapshot.listeners if snapshot else [])
            if listener and other.overlaps(LOOPBACK, port) and other.uid != listener.uid and key != "port"
        },
    )


def _address_problems(host: FleetHost, services: list[PlannedService], snapshot: Snapshot) -> Iterator[PlanProblem]:
    for service in services:
        listen = service.spec.listen_address()
        client = next((client for client in service.clients if client.host != host.name), None)
        name = listen or (service.address if client else None)
        found = snapshot.addresses.get(name or "")
        if found and found.error:
            key = "listen" if listen else "address"
            yield PlanProblem("host.address", found.error, f"Set {key} to one that `ip address` shows on the host.")
        elif client and (name is None or is_loopback(service.bind)):
            where = f"its address {name} is loopback on the host" if name else "its address is unknown"
            yield PlanProblem("host.address", f"{where}, but {client.host} must reach it", SET_ADDRESS)
        for peer in service.spec.depends_on(service.upstreams):
            if peer.address is None and peer.host != host.name:
                message = f"{service.name} needs {peer.label}, whose address is unknown"
                yield PlanProblem("host.address", message, f"Bring {peer.host} back, or set its address.", peer.host)


def _size_up(plan: HostPlan, occupancy: Occupancy) -> Iterator[PlanProblem]:
    """Give the services their memory limits, and the plan its notes. Yield what cannot be loaded."""
    for service in (service for service in plan.services if service.gpus):
        fit = fit_on(service.gpus, service, occupancy)
        service.memory_limit = memory_limit(fit, occupancy)
        if is_loaded(fit, occupancy):
            continue
        if fit.fails and "gpu.memory" not in plan.host.settings.ignore_checks:
            yield fit.problem(occupancy)
        elif fit.need.unknown:
            plan.notes.append(
                PlanProblem("gpu.memory", f"whether {service.name} fits is unknown: {fit.need.unknown}", "")
            )
        else:
            plan.notes.append(PlanProblem("gpu.memory", str(fit), ""))
        busy = [gpu for gpu in service.gpus if not (occupancy.is_healthy(gpu) and occupancy.is_free(gpu))]
        if busy and not fit.fails and not service.spec.gpu_request().shared:
            message = f"{service.name} gets {numbered(busy)}, which others use or which has errors{occupancy.table()}"
            plan.notes.append(PlanProblem("gpu.ids", message, "Free it, or change gpus."))


def _complete(fleet: Fleet, plan: HostPlan, snapshot: Snapshot) -> None:
    chosen, manager = HostStacks(fleet.locks, plan.host, snapshot), choose_manager(plan, snapshot)
    plan.stack, plan.stacks, problems = chosen.own, chosen.by_id, chosen.problems
    plan_tools(fleet, plan, snapshot, manager)
    plan.notes += chosen.notes
    for service in plan.services:
        stack = chosen.by_service[service.name]
        service.stack, service.lock = snapshot.layout.stacks / stack.id, stack.lock
    occupancy = Occupancy(plan)
    if plan.on_gpus and not problems:
        problems += place(occupancy)
    if not problems:
        problems += [
            replace(one, placement_error=True)
            for service in plan.services
            for one in service.spec.placement_errors(service)
        ]
    if not problems:
        problems += judge_loading(plan, occupancy, fleet.locks.values())
    if not problems:
        problems += _size_up(plan, occupancy)
    for service in plan.services:
        plan.notes += [*service.spec.remarks(service), *service.spec.unjudged(service)]
    problems += privilege_problems(plan, snapshot)
    problems += _address_problems(plan.host, plan.services, snapshot)
    plan.problems = list(dict.fromkeys(problems))
    for service in plan.services:
        service.process = process_of(service, chosen.by_service[service.name])
    if not plan.problems:
        plan.release = make_release(plan, plan.services, manager)
        plan.older_entries = {entry["name"]: entry for entry in entries_without_wait(plan, manager)}
