"""The record of how a release's services are tried and drained."""

from gpufleet.agent.protocol.releases import Health
from gpufleet.services.base import PlannedService


def health_of(services: list[PlannedService]) -> Health:
    """How each is tried and drained. It is stored with the release, so that a rollback needs no inventory."""
    return {
        one.name: {
            "ready": {str(index): trial.to_json() for index, trial in enumerate(one.spec.readiness_probes(one))},
            "start_timeout": one.spec.start_timeout,
            "retry_line": one.spec.retry_line,
            "drain": drain.to_json() if (drain := one.spec.drain_action(one)) else None,
            "pools": one.spec.pools(one),
            "secrets": list(one.spec.secrets()),
            "commits": {ref.label: pin.commit for ref, pin in one.pins.items() if pin.commit},
            "open_ports": one.spec.unauthenticated_ports(one),
        }
        for one in services
    }
