"""The record of how a release's services are tried and drained."""

from gpufleet.agent.protocol.releases import Health, ServiceHealth
from gpufleet.services.base import PlannedService, retry_line_of


def _health(service: PlannedService) -> ServiceHealth:
    spec, drain = service.spec, service.spec.drain_action(service)
    ready = [trial for trial in spec.readiness_probes(service) if trial.on == service.host]
    return {
        "ready": {str(index): trial.to_json() for index, trial in enumerate(ready)},
        "start_timeout": spec.start_timeout,
        "retry_line": retry_line_of(spec),
        "drain": drain.to_json() if drain and drain.on == service.host else None,
        "pools": spec.pools(service),
        "secrets": list(spec.secrets()),
        "commits": {ref.label: pin.commit for ref, pin in service.pins.items() if pin.commit},
        "open_ports": spec.unauthenticated_ports(service),
    }


def health_of(services: list[PlannedService]) -> Health:
    """What their own host does for them. It is stored with the release, so that a rollback needs no inventory.

    The trials that name another host are the rollout's to make.
    """
    return {service.name: _health(service) for service in services}
