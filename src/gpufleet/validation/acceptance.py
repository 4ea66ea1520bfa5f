"""Which checks decide whether a host may serve, and their verdict."""

from collections.abc import Collection, Mapping

from gpufleet.agent.core.disk import digest_of
from gpufleet.plan.model import HostPlan
from gpufleet.validation.engine import Validation
from gpufleet.validation.findings import Finding
from gpufleet.validation.registry import Check

# A host that fails one of these is not worth the install of a stack.
HARDWARE = (
    *("host.", "driver.", "network.rdma", "network.gpudirect"),
    *("gpu.count", "gpu.health", "gpu.throttle", "gpu.links", "gpu.uniform"),
)


def before_services(checks: Mapping[str, Check]) -> set[str]:
    """The firewall comes with the services, and the burn-in is a step of its own."""
    return {one.id for one in checks.values() if (one.deep or not one.kinds) and not one.load} - {"host.firewall"}


def before_stack(checks: Mapping[str, Check]) -> set[str]:
    return {name for name in before_services(checks) if name.startswith(HARDWARE) and not checks[name].deep}


def own_findings(validation: Validation, name: str, selected: Collection[str]) -> list[Finding]:
    """With the causes that are the host's own. That another host is broken says nothing against this one."""
    found = list(validation.of_host(name, selected))
    return list(dict.fromkeys([*found, *(one.cause for one in found if one.cause and one.cause.host == name)]))


def reasons_against(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.status in ("fail", "unknown")]


def basis_of(plan: HostPlan, checks: Collection[str]) -> str:
    """While this stays the same, an interrupted onboarding need not repeat its deep checks."""
    snapshot = plan.snapshot
    assert snapshot
    settings = plan.host.settings.model_dump(mode="json", include={"ignore_checks", "thresholds"})
    placement = [[gpu.uuid for gpu in service.gpus] for service in plan.services]
    stacks = " ".join(sorted(plan.stacks.keys() - {plan.tools and plan.tools.id})) or None
    return digest_of([snapshot.boot, snapshot.driver.version, stacks, placement, settings, sorted(checks)])
