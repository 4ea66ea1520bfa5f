"""What the hosts of a replica that spans several need of each other."""

from collections.abc import Iterator

from gpufleet.errors import PlanProblem
from gpufleet.fleet.host import SET_ADDRESS
from gpufleet.graphs import reached
from gpufleet.plan.model import HostPlan, Plan
from gpufleet.services.base import Link
from gpufleet.settings import is_loopback


def join_members(plan: Plan) -> None:
    for name, host in plan.items():
        for service in (service for service in host.services if service.members):
            host.partners |= {one.host: plan[one.host] for one in service.members if one.host != name}
            if host.snapshot and host.ip:
                service.link = Link(host.ip, host.snapshot.interfaces.get(host.ip))


def with_partners(plan: Plan, names: list[str]) -> list[str]:
    """Those hosts, and all that move with them, in the inventory's order."""
    found = reached(names, lambda name: plan[name].partners)
    return names if len(found) == len(names) else [name for name in plan if name in found]


def span_problems(plan: HostPlan) -> Iterator[PlanProblem]:
    for service in (service for service in plan.services if service.members):
        if not service.link or not service.link.interface or is_loopback(service.link.ip):
            what = (
                f"{plan.ip} is not the first address of one of its network interfaces"
                if plan.ip
                else "its address is unknown"
            )
            yield PlanProblem("host.address", f"{service.name} spans hosts, but {what}", SET_ADDRESS)
        for other in service.members:
            if not other.examined:
                message = f"{service.name} also spans {other.host}, which does not answer"
                fix = f'Bring {other.host} back, or set "maintenance": True on it.'
                yield PlanProblem("service.config", message, fix, other.host, placement_error=True)
            elif service.lock and other.lock and service.lock.name != other.lock.name:
                message = f"{service.name} would run on {service.lock.name}, but on {other.lock.name} on {other.host}"
                yield PlanProblem("service.config", message, "Set its stack to one that suits both.")


def open_ranks(plan: HostPlan) -> Iterator[PlanProblem]:
    if plan.host.settings.peer_firewall is None and "host.firewall" not in plan.host.settings.ignore_checks:
        for service in (service for service in plan.services if service.members):
            message = f"whoever reaches the ranks of {service.name} can run code as the services' user"
            fix = 'Set "peer_firewall": True. If another firewall keeps strangers out, ignore this check: host.firewall'
            yield PlanProblem("host.firewall", message, fix)
