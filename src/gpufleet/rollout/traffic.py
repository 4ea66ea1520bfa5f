"""Taking services out of traffic and putting them back, by trials on the hosts that send them requests."""

from collections.abc import Collection, Iterable, Mapping

from gpufleet.agent.core.common import HostError
from gpufleet.rollout.trials import first_error
from gpufleet.services.base import PlannedService
from gpufleet.transport.remote import Remote


def _dispensable(services: Iterable[PlannedService], covered: Collection[str] | None) -> list[PlannedService]:
    """Leave out the last of a pool. Its host restarts those one after another, which taking all out would undo."""
    return [one for one in services if covered is None or set(one.spec.pools(one)) <= set(covered)]


def take_out(remotes: Mapping[str, Remote], services: list[PlannedService], covered: Collection[str] | None) -> None:
    """Stop new requests to them. Without `covered`, also to the last of a pool. A router that is down sends none."""
    for service in _dispensable(services, covered):
        for action in service.spec.deregister_actions(service):
            if error := first_error(remotes, [action]):
                remotes[service.host].log(f"{service.name} is not taken out of traffic at {action.on}: {error}")


def drain(remotes: Mapping[str, Remote], services: list[PlannedService], covered: Collection[str] | None) -> None:
    """Make the drains that name another host. A service that cannot be drained is stopped all the same."""
    for service in _dispensable(services, covered):
        action = service.spec.drain_action(service)
        if action and action.on != service.host and (error := first_error(remotes, [action])):
            remotes[service.host].log(f"{service.name} is not drained at {action.on}: {error}")


def put_back(remotes: Mapping[str, Remote], services: list[PlannedService]) -> None:
    """Send them requests again. It does no harm to one that was never taken out."""
    errors = [
        f"{service.name} is not put back into traffic at {action.on}: {error}"
        for service in services
        for action in service.spec.register_actions(service)
        if (error := first_error(remotes, [action]))
    ]
    if errors:
        raise HostError("\n".join(errors), "Fix that, and deploy again.")
