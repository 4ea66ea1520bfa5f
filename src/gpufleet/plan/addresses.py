"""Where each service listens, and where its clients find it."""

from collections.abc import Iterator

from gpufleet.agent.core.layout import Layout
from gpufleet.errors import PlanProblem
from gpufleet.fleet.fleet import Fleet
from gpufleet.fleet.host import SET_ADDRESS, FleetHost
from gpufleet.plan.model import HostPlan
from gpufleet.plan.ports import allot_ports
from gpufleet.services.base import LOOPBACK, DeclaredService, PlannedService
from gpufleet.settings import is_loopback, is_wildcard
from gpufleet.snapshot.host import Snapshot


def _ip_of(name: str, snapshot: Snapshot | None) -> str:
    found = snapshot.addresses.get(name) if snapshot else None
    return found.ip if found and found.ip else name


def _locate(fleet: Fleet, plan: HostPlan, declared: DeclaredService, ports: dict[str, int]) -> PlannedService:
    """A port binds loopback unless the inventory opens it or a peer needs it, and then only that address."""
    snapshot, listen = plan.snapshot, declared.spec.listen_address()
    is_follower = declared in declared.members[1:]
    called_from_afar = is_follower or any(client.host != declared.host for client in declared.clients)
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


def address_problems(host: FleetHost, services: list[PlannedService], snapshot: Snapshot) -> Iterator[PlanProblem]:
    for service in services:
        listen = service.spec.listen_address()
        client = next((client for client in service.clients if client.host != host.name), None)
        name = listen or (service.address if client else None)
        found = snapshot.addresses.get(name or "")
        if found and found.error:
            key = "listen" if listen else "address"
            yield PlanProblem("host.address", found.error, f"Set {key} to one that `ip address` shows on the host.")
        elif client and listen and is_loopback(service.bind):
            message = f"{service.name} listens on {listen}, which is loopback, but {client.host} must reach it"
            yield PlanProblem("host.address", message, f"Remove listen from {service.name}, or give another address.")
        elif client and (name is None or is_loopback(service.bind)):
            where = f"its address {name} is loopback on the host" if name else "its address is unknown"
            yield PlanProblem("host.address", f"{where}, but {client.host} must reach it", SET_ADDRESS)
        for peer in service.spec.depends_on(service.upstreams):
            if peer.address is None and peer.host != host.name:
                message = f"{service.name} needs {peer.label}, whose address is unknown"
                yield PlanProblem("host.address", message, f"Bring {peer.host} back, or set its address.", peer.host)


def locate(fleet: Fleet, plan: HostPlan, services: list[DeclaredService]) -> None:
    """Give the plan those services, with their ports and addresses."""
    ports = allot_ports([one.spec for one in services], plan.snapshot if plan.host.settings.managed else None)
    plan.services = [_locate(fleet, plan, declared, ports[declared.name]) for declared in services]
