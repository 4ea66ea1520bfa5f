"""From the fleet and the snapshots to the plan."""

from collections.abc import Iterator, Mapping

from gpufleet.agent.layout import Layout
from gpufleet.fleet.fleet import Fleet
from gpufleet.fleet.host import SET_ADDRESS, FleetHost
from gpufleet.fleet.settings import is_loopback, is_wildcard
from gpufleet.plan.model import HostPlan, Plan, Problem
from gpufleet.plan.placement import place
from gpufleet.plan.ports import allot_ports
from gpufleet.plan.release import choose_manager, describe, make_release, privilege_problems
from gpufleet.plan.stack import choose_stack
from gpufleet.probe.snapshot import Snapshot
from gpufleet.services.base import LOOPBACK, Declared, Placed


def make_plan(fleet: Fleet, snapshots: Mapping[str, Snapshot]) -> Plan:
    """Every host gets a plan. One without a snapshot gets only its services' ports and addresses."""
    remembered = {
        name: address
        for snapshot in snapshots.values()
        if snapshot.release
        for name, address in snapshot.release.addresses.items()
    }
    plan: Plan = {}
    placed: dict[Declared, Placed] = {}
    for name, host in fleet.hosts.items():
        snapshot = snapshots.get(name)
        address = host.settings.address or (snapshot.ssh_address if snapshot else remembered.get(name))
        plan[name] = HostPlan(host, snapshot, address)
        ports = allot_ports(list(host.services.values()), snapshot if host.settings.managed else None)
        for declared in fleet.services[name]:
            placed[declared] = _locate(fleet, plan[name], declared, ports[declared.name])
            plan[name].services.append(placed[declared])
    for declared, service in placed.items():
        service.callees = [placed[callee] for callee in declared.callees]
        service.callers = [placed[caller] for caller in declared.callers]
    for host_plan in plan.values():
        if host_plan.snapshot and host_plan.host.deployed:
            _complete(fleet, host_plan, host_plan.snapshot)
    return plan


def _ip_of(name: str, snapshot: Snapshot | None) -> str:
    found = snapshot.addresses.get(name) if snapshot else None
    return found.ip if found and found.ip else name


def _locate(fleet: Fleet, plan: HostPlan, declared: Declared, ports: dict[str, int]) -> Placed:
    """A port binds loopback unless the inventory opens it or a peer needs it, and then only that address."""
    snapshot, listen = plan.snapshot, declared.spec.listen_address()
    called_from_afar = any(caller.host != declared.host for caller in declared.callers)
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
    return Placed(
        host=declared.host,
        spec=declared.spec,
        managed=declared.managed,
        workspace=fleet.workspace,
        layout=snapshot.layout if snapshot else Layout("", ""),
        ports=ports,
        bind=bind,
        address=address,
        examined=snapshot is not None,
        maintenance=plan.host.settings.maintenance,
        listener=listener if address else None,
    )


def _address_problems(host: FleetHost, services: list[Placed], snapshot: Snapshot) -> Iterator[Problem]:
    for service in services:
        listen = service.spec.listen_address()
        caller = next((caller for caller in service.callers if caller.host != host.name), None)
        name = listen or (service.address if caller else None)
        found = snapshot.addresses.get(name or "")
        if found and found.error:
            key = "listen" if listen else "address"
            yield Problem("host.address", found.error, f"Set {key} to one that `ip address` shows on the host.")
        elif caller and (name is None or is_loopback(service.bind)):
            where = f"its address {name} is loopback on the host" if name else "its address is unknown"
            yield Problem("host.address", f"{where}, but {caller.host} must reach it", SET_ADDRESS)
        for peer in service.spec.waits_for(service.callees):
            if peer.address is None and peer.host != host.name:
                message = f"{service.name} needs {peer.label}, whose address is unknown"
                yield Problem("host.address", message, f"Bring {peer.host} back, or set its address.", peer.host)


def _complete(fleet: Fleet, plan: HostPlan, snapshot: Snapshot) -> None:
    plan.stack, problems = choose_stack(plan.host, fleet.candidate_locks(plan.host), snapshot)
    if plan.stack.build.accelerator == "cuda" and not problems:
        problems += place(plan.services, snapshot)
    problems += privilege_problems(plan, snapshot)
    problems += _address_problems(plan.host, plan.services, snapshot)
    plan.problems = list(dict.fromkeys(problems))
    for service in plan.services:
        service.stack = snapshot.layout.stacks / plan.stack.id
        service.process = describe(service, plan.stack)
    if not plan.problems:
        plan.release = make_release(plan.stack, plan.services, choose_manager(plan, snapshot), snapshot.root)
