"""Which services are on faulty GPUs, and which of those that were withdrawn may return."""

from collections.abc import Collection

from gpufleet.errors import PlanProblem
from gpufleet.plan.health import bar_to_cuda, faults_of
from gpufleet.plan.model import HostPlan, Plan
from gpufleet.services.base import PlannedService

HEALTH, COUNT = "gpu.health", "gpu.count"
HEALTH_READINGS = {"ecc_errors", "remap", "retirement_pending", "recovery"}


def fault_of(host: HostPlan, uuids: Collection[str]) -> str | None:
    """What is certainly wrong with one of those GPUs.

    A driver that does not start is not, as after an upgrade of its libraries: what runs on it goes on running.
    """
    snapshot, settings = host.snapshot, host.host.settings
    if snapshot is None or not uuids or HEALTH in settings.ignore_checks:
        return None
    driver = snapshot.driver
    for gpu in (gpu for gpu in driver.gpus if gpu.uuid in uuids):
        if faults := [one.message for one in faults_of(gpu, snapshot, settings.thresholds)]:
            return f"GPU {gpu.index}: {'; '.join(faults)}"
    is_read = driver.fault in (None, "lost") and not any(gpu.unmeasured for gpu in driver.gpus)
    gone = set(uuids) - {gpu.uuid for gpu in driver.gpus}
    return f"its GPU {min(gone)} is lost" if gone and is_read and COUNT not in settings.ignore_checks else None


def _doubt(host: HostPlan, name: str) -> str | None:
    """Why the GPUs that a service was withdrawn from are not known to be well."""
    snapshot = host.snapshot
    if snapshot is None:
        return f"{host.host.name} does not answer"
    record = snapshot.withdrawn.get(name)
    if record is None or HEALTH in host.host.settings.ignore_checks:
        return None
    if fault := fault_of(host, record.gpus):
        return fault
    gpus = [gpu for gpu in snapshot.driver.working_gpus if gpu.uuid in record.gpus]
    if len(gpus) < len(record.gpus) or any(HEALTH_READINGS & gpu.unread.keys() for gpu in gpus):
        return "its GPUs cannot be read"
    if "Xid" in record.reason and "xids" in snapshot.errors:
        return "the kernel log cannot be read"
    return next((f"GPU {gpu.index}: {bar.message}" for gpu in gpus if (bar := bar_to_cuda(gpu, snapshot))), None)


def _stays_on_them(host: HostPlan, service: PlannedService) -> bool:
    record = host.snapshot.withdrawn.get(service.name) if host.snapshot else None
    return not (record and service.gpus) or any(gpu.uuid in record.gpus for gpu in service.gpus)


def judge_withdrawals(plan: Plan) -> None:
    """A replica that spans hosts is out, and returns, as a whole."""
    for name, host in plan.items():
        for service in (one for one in host.services if host.snapshot and one.name in host.snapshot.withdrawn):
            for member in service.members or [service]:
                if doubt := _doubt(plan[member.host], member.name):
                    reason = doubt if member.host == name else f"on {member.host}, {doubt}"
                    host.unwell.setdefault(service.name, reason)
                    if _stays_on_them(plan[member.host], member):
                        host.withheld.setdefault(service.name, reason)
        fix = "Mend the GPU, and it returns with the next deploy or round of `watch --heal`. Or give it other gpus."
        host.notes += [
            PlanProblem(HEALTH, f"{one} stays out of traffic: {why}", fix) for one, why in host.withheld.items()
        ]
