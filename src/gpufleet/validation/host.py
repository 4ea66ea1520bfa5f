"""What a check sees."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from gpufleet.plan.model import HostPlan, StackPlan
from gpufleet.plan.occupancy import Occupancy
from gpufleet.services.base import PlannedService, Trial
from gpufleet.snapshot.host import Snapshot
from gpufleet.validation.findings import Finding, Repair, fail

if TYPE_CHECKING:
    from gpufleet.validation.engine import Validation


class Untried(Exception):
    """A check asked for a trial that was not made."""


class Host:
    def __init__(self, validation: Validation, plan: HostPlan, snapshot: Snapshot) -> None:
        self._validation = validation
        self.name = plan.host.name
        self.data = plan.host.data
        self.thresholds = plan.host.settings.thresholds
        self.settings = plan.host.settings
        self.workspace = validation.fleet.workspace
        self.plan = plan
        self.snapshot = snapshot

    @cached_property
    def occupancy(self) -> Occupancy:
        return Occupancy(self.plan)

    @property
    def differences(self) -> list[str] | None:
        """From the other hosts of its groups. None if there is none to compare it with."""
        return self._validation.differences.get(self.name)

    def tried(self, subject: PlannedService | str, label: str) -> dict[str, Any] | None:
        """The result of a service's or a host's trial, if it was made. Its `error` is None if all went well."""
        return self._validation.results.get((subject, label))

    def trial(self, subject: PlannedService | str, label: str) -> dict[str, Any]:
        """As `tried`, but a trial that was not made leaves the check unknown."""
        result = self.tried(subject, label)
        if result is None:
            raise Untried(f"{subject if isinstance(subject, str) else subject.name}: it could not be tried")
        return result

    def request(self, label: str) -> Trial | None:
        """What this host was asked to try."""
        return self._validation.trials.get((self.name, label))

    def fault(self, subject: PlannedService | StackPlan | str, *check_ids: str) -> Finding | None:
        """The failure behind the first of those checks that does not hold, for a host, a service or an own stack."""
        if isinstance(subject, str):
            return self._validation.fault(subject, None, check_ids)
        return self._validation.fault(self.name if isinstance(subject, StackPlan) else subject.host, subject, check_ids)

    def gpu_fault(self, service: PlannedService) -> Finding | None:
        """The failure of one of the GPUs that a service of this host has, or had at its deploy."""
        before = self.snapshot.remembered(service.name)
        gpus = {gpu.uuid: gpu for gpu in self.snapshot.driver.gpus}
        uuids = {*(before.gpus if before else []), *(gpu.uuid for gpu in service.gpus)}
        gone = uuids - gpus.keys() or (not service.managed and service.spec.gpu_request().ids and self.plan.problems)
        sick = gone or any(self.occupancy.faults(gpus[uuid]) for uuid in uuids)
        return self.fault(service, "gpu.count", "gpu.health") if sick else None

    def deploy_again(self) -> str:
        return f"invoke onboard {self.name}" if self.snapshot.quarantined else f"invoke deploy --limit {self.name}"

    def restore_file(self) -> str:
        """A deploy does not look as deep as --deep does, but it does see that a file is gone."""
        return f"{'Delete any file named here, then: ' * self.snapshot.deep}{self.deploy_again()}"

    def read_log(self, service: PlannedService) -> str:
        if not service.managed:
            return f"Read the log of {service.label}."
        return f"invoke logs --limit {service.host} --service {service.name} --lines 300"

    def restart(self, service: PlannedService) -> str:
        if not service.managed:
            return f"Restart {service.label}."
        if service.host == self.name and self.snapshot.quarantined:
            return self.deploy_again()
        return f"invoke restart --limit {service.host} --service {service.name}"

    def wedged(self, service: PlannedService, message: str) -> Finding:
        """The failure of a service that runs, but no longer does its work."""
        finding = fail(message, self.restart(service))
        return finding.with_repair(Repair("restart", service.name)) if service.managed else finding
