"""Which services are on faulty GPUs, and which of those that were withdrawn may return."""

from collections.abc import Collection, Iterator

from gpufleet.errors import PlanProblem
from gpufleet.plan.health import bar_to_cuda, faults_of
from gpufleet.plan.model import HostPlan, Plan
from gpufleet.services.base import PlannedService

HEALTH, COUNT = "gpu.health", "gpu.count"
HEALTH_READINGS = {"ecc_errors", "remap", "retirement_pending", "recovery"}


def faulty_gpus(host: HostPlan, uuids: Collection[str]) -> dict[str, str]:
    """Those of them of which something is certainly wrong, each with what.

    A driver that does not start is no such fault, as after an upgrade of its libraries: what runs on it goes on.
    """
    snapshot, settings = host.snapshot, host.host.settings
    if snapshot is None or HEALTH in settings.ignore_checks:
        return {}
    driver, found = snapshot.driver, {}
    for gpu in (gpu for gpu in driver.gpus if gpu.uuid in uuids):
        if faults := [one.message for one in faults_of(gpu, snapshot, settings.thresholds)]:
            found[gpu.uuid] = f"GPU {gpu.index}: {'; '.join(faults)}"
    is_read = driver.fault in (None, "lost") and not any(gpu.unmeasured for gpu in driver.gpus)
    gone = set(uuids) - {gpu.uuid for gpu in driver.gpus} if is_read and COUNT not in settings.ignore_checks else ()
    return found | {uuid: f"{uuid} is lost" for uuid in sorted(gone)}


def running_on(host: HostPlan, service: PlannedService) -> list[str]:
    """The UUIDs of the GPUs that it was deployed on, which may not be those that a deploy would give it now."""
    released = host.snapshot.remembered(service.name) if host.snapshot else None
    return released.gpus if released else [gpu.uuid for gpu in service.gpus]


def doubt_of(host: HostPlan, uuids: Collection[str], reason: str = "") -> str | None:
    """Why those GPUs are not known to be well. `reason` is an earlier fault of theirs."""
    snapshot = host.snapshot
    if snapshot is None:
        return f"{host.host.name} does not answer"
    if HEALTH in host.host.settings.ignore_checks:
        return None
    if faults := faulty_gpus(host, uuids):
        return "; ".join(faults.values())
    gpus = [gpu for gpu in snapshot.driver.working_gpus if gpu.uuid in uuids]
    if len(gpus) < len(uuids) or any(HEALTH_READINGS & gpu.unread.keys() for gpu in gpus):
        return "its GPUs cannot be read"
    if "Xid" in reason and "xids" in snapshot.errors:
        return "the kernel log cannot be read"
    return next((f"GPU {gpu.index}: {bar.message}" for gpu in gpus if (bar := bar_to_cuda(gpu, snapshot))), None)


def _doubts(host: HostPlan, service: PlannedService) -> tuple[str | None, str | None]:
    """Against its return as it was deployed, and against its return as it is planned."""
    record = host.snapshot.withdrawn.get(service.name) if host.snapshot else None
    if record is None:
        return (doubt_of(host, []),) * 2
    deployed = running_on(host, service)
    planned = [gpu.uuid for gpu in service.gpus] or deployed
    has_moved = not set(planned) & set(record.gpus)
    return doubt_of(host, deployed, record.reason), None if has_moved else doubt_of(host, planned, record.reason)


def _successors(host: HostPlan) -> Iterator[PlanProblem]:
    """Under another name, a withdrawn replica would start on its faulty GPU."""
    withdrawn = host.snapshot.withdrawn if host.snapshot else {}
    faults = faulty_gpus(host, [uuid for record in withdrawn.values() for uuid in record.gpus])
    for service in (one for one in host.services if faults and one.name not in withdrawn):
        before = host.snapshot.remembered(service.name) if host.snapshot else None
        for gpu in (gpu for gpu in service.gpus if gpu.uuid in faults and not (before and gpu.uuid in before.gpus)):
            message = f"{service.name} would start where a replica was taken out: {faults[gpu.uuid]}"
            yield PlanProblem("gpu.ids", message, "Mend that GPU, or change gpus.", rests_on=(HEALTH,))


def judge_withdrawals(plan: Plan) -> None:
    """A replica that spans hosts is out, and returns, as a whole."""
    for name, host in plan.items():
        for service in (one for one in host.services if host.snapshot and one.name in host.snapshot.withdrawn):
            for member in service.members or [service]:
                for found, doubt in zip((host.unwell, host.withheld), _doubts(plan[member.host], member), strict=True):
                    if doubt:
                        found.setdefault(service.name, doubt if member.host == name else f"on {member.host}, {doubt}")
        fix = "Mend the GPU, and it returns with the next deploy or round of `watch --heal`. Or give it other gpus."
        host.notes += [
            PlanProblem(HEALTH, f"{one} stays out of traffic: {why}", fix) for one, why in host.withheld.items()
        ]
        host.problems += _successors(host)
