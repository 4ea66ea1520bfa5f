"""What a check sees."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from gpufleet.agent.protocol.results import Result
from gpufleet.plan.model import HostPlan, Plan, StackPlan
from gpufleet.plan.occupancy import Occupancy
from gpufleet.plan.spans import with_partners
from gpufleet.services.base import Label, PlannedService, Trial
from gpufleet.snapshot.host import Snapshot
from gpufleet.validation.counters import Rises
from gpufleet.validation.findings import Finding, Repair, fail, unknown
from gpufleet.validation.load.outcome import Load
from gpufleet.validation.view import DriverInfo, GpuInfo, ServiceInfo, driver_info, gpu_info, service_info

if TYPE_CHECKING:
    from gpufleet.validation.engine import Validation


R = TypeVar("R", bound=Result)


class Untried(Exception):
    """A check asked for a trial that was not made, or for a reading that could not be taken."""


def unread_part(snapshot: Snapshot, parts: Iterable[str]) -> Finding | None:
    for part in parts:
        if error := snapshot.errors.get(part):
            fix = "Try again with a longer --timeout." if error.startswith("no result within") else "Fix that."
            return unknown(f"the probe could not read its {part}: {error}", fix)
    return None


class Host:
    """`name`, `data`, `driver`, `gpus` and `services` are public. The rest is for the built-in checks."""

    def __init__(self, validation: Validation, plan: HostPlan, snapshot: Snapshot) -> None:
        self._validation = validation
        self.name = plan.host.name
        self.data = plan.host.data
        self.thresholds = plan.host.settings.thresholds
        self.settings = plan.host.settings
        self.workspace = validation.fleet.workspace
        self.plan = plan
        self.snapshot = snapshot

    def _require(self, *parts: str) -> None:
        """An empty list must not pass for what could not be read."""
        if unread := unread_part(self.snapshot, parts):
            raise Untried(unread.message, unread.fix)

    @cached_property
    def driver(self) -> DriverInfo:
        self._require("driver")
        return driver_info(self.snapshot)

    @cached_property
    def gpus(self) -> tuple[GpuInfo, ...]:
        driver = self.snapshot.driver
        self._require("driver")
        if driver.error and driver.fault != "no library" and self.settings.device != "cpu":
            raise Untried(f"the GPUs could not be read: {driver.error}")
        return tuple(gpu_info(gpu, self.plan) for gpu in driver.gpus)

    @cached_property
    def services(self) -> tuple[ServiceInfo, ...]:
        self._require("services", "listeners")
        return tuple(service_info(service, self.snapshot) for service in self.plan.services)

    @cached_property
    def occupancy(self) -> Occupancy:
        return Occupancy(self.plan)

    @property
    def load(self) -> Load:
        """The burn-in, for a check that has `load`."""
        assert self._validation.load
        return self._validation.load

    @property
    def fleet(self) -> Plan:
        return self._validation.plan

    def rises(self, check_id: str) -> Rises:
        """How the error counters that the check reads have changed."""
        return self._validation.rises.get((self.name, check_id), Rises())

    def result_or_none(self, subject: PlannedService | str, label: Label[R]) -> R | None:
        """The result of a service's or a host's trial, if it was made. Its `error` is None if all went well."""
        result: R | None = self._validation.results.get((subject, label))
        return result

    def result(self, subject: PlannedService | str, label: Label[R]) -> R:
        """As `result_or_none`, but a trial that was not made leaves the check unknown."""
        result = self.result_or_none(subject, label)
        if result is None:
            raise Untried(f"{subject if isinstance(subject, str) else subject.name}: it could not be tried")
        return result

    def trial(self, label: Label[R]) -> Trial[R] | None:
        """What this host was asked to try."""
        return self._validation.trials.get((self.name, label))

    def fault(self, subject: PlannedService | StackPlan | str, *check_ids: str) -> Finding | None:
        """The failure behind the first of those checks that does not hold, for a host, a service or an own stack."""
        if isinstance(subject, str):
            return self._validation.fault(subject, None, check_ids)
        return self._validation.fault(self.name if isinstance(subject, StackPlan) else subject.host, subject, check_ids)

    def knows(self, name: str) -> bool:
        """Whether the inventory has that host."""
        return name in self._validation.plan

    def gpu_fault(self, service: PlannedService) -> Finding | None:
        """The failure of one of the GPUs that a service of this host has, or had at its deploy."""
        before = self.snapshot.remembered(service.name)
        gpus = {gpu.uuid: gpu for gpu in self.snapshot.driver.gpus}
        uuids = {*(before.gpus if before else []), *(gpu.uuid for gpu in service.gpus)}
        gone = uuids - gpus.keys() or (not service.managed and service.spec.gpu_request().ids and self.plan.problems)
        sick = gone or any(self.occupancy.faults(gpus[uuid]) for uuid in uuids)
        return self.fault(service, "gpu.count", "gpu.health") if sick else None

    def deploy_again(self) -> str:
        if self.snapshot.quarantined:
            return f"invoke onboard {self.name}"
        if self.plan.successors:
            return "invoke deploy"
        return f"invoke deploy --limit {','.join(with_partners(self._validation.plan, [self.name]))}"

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


@dataclass(frozen=True)
class Group:
    """A group of the inventory, with those of its hosts that can be judged. There are at least two."""

    name: str
    hosts: tuple[Host, ...]
