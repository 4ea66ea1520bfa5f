"""Which of a validation's failures can be fixed safely, and how."""

from dataclasses import dataclass, field

from gpufleet.agent.core.disk import digest_of
from gpufleet.plan.changes import Changes
from gpufleet.plan.model import HostPlan
from gpufleet.validation.engine import Validation
from gpufleet.validation.findings import Finding


@dataclass
class HostRepairs:
    plan: HostPlan
    locks: list[str] = field(default_factory=list)
    records: list[str] = field(default_factory=list)
    deploying: set[str] = field(default_factory=set)
    restarts: list[str] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    left: list[Finding] = field(default_factory=list)
    doubts: list[Finding] = field(default_factory=list)
    """The locks that may or may not be stale."""
    withheld: str | None = None
    """Why what a deploy would fix is left."""


def _has_new_firewall(changes: Changes) -> bool:
    walls = [wall and wall.to_json() for wall in (changes.plan.firewall, changes.snapshot.firewall)]
    return walls[0] != walls[1] and not changes.snapshot.state.damaged("firewall")


def _has_new_settings(changes: Changes) -> bool:
    """Whether a deploy would do more than put back what was deployed. New GPUs or a new CPU only change the ops."""
    snapshot, stack, release = changes.snapshot, changes.stack, changes.plan.release
    if not release:
        return True
    if snapshot.state.damaged("release", "stack") and snapshot.services:  # each service's digest covers its stack
        return {one["name"]: one["digest"] for one in release["services"]} != {
            name: seen.digest for name, seen in snapshot.services.items()
        } or _has_new_firewall(changes)
    if not snapshot.stack:
        return not (snapshot.release and snapshot.release.id == release["id"] and snapshot.state.damaged("stack"))
    if _has_new_firewall(changes):
        return True
    old = snapshot.stack
    if (old.lock_digest, old.build.accelerator, old.build.ops) != (
        stack.lock.digest,
        stack.build.accelerator,
        stack.build.ops,
    ):
        return True
    planned = {
        entry["name"]: digest_of(
            [
                entry["definition"].replace(stack.id, old.id),
                {name: text.replace(stack.id, old.id) for name, text in entry["files"].items()},
            ]
        )
        for entry in release["services"]
    }
    return planned != {name: seen.digest for name, seen in snapshot.services.items()}


def _why_no_deploy(changes: Changes | None) -> str | None:
    if changes is None or _has_new_settings(changes):
        return "the inventory, the GPUs or gpufleet changed since the deploy, which is for `invoke deploy` to apply"
    return next((problem.message for problem in [*changes.refusals(), *changes.missing_inputs()]), None)


def _waiters(plan: HostPlan, lock: str, findings: list[Finding]) -> list[str]:
    """The services whose cache holds the lock, and that are not well. Once it is gone they would fail, not go on."""
    unwell = {finding.service for finding in findings if finding.status == "fail" or finding.cause}
    seen = plan.snapshot.services if plan.snapshot else {}
    return [
        service.name
        for service in plan.services
        if service.managed
        and service.name in unwell
        and service.name in seen
        and seen[service.name].state != "stopped"
        and lock.startswith(
            (f"{service.work}/", f"{(seen[service.name].env or {}).get('TORCH_EXTENSIONS_DIR', service.work)}/")
        )
    ]


def plan_repairs(name: str, findings: list[Finding], validation: Validation) -> HostRepairs:
    """On an unmanaged host, only stale locks are removed."""
    plan = validation.plan[name]
    found, changes = HostRepairs(plan), Changes.of(plan, validation.fleet.workspace)
    for finding in (finding for finding in findings if finding.status == "fail"):
        repair = finding.repair
        if repair and repair.action == "unlock":
            found.locks.append(repair.target)
            found.restarts += _waiters(plan, repair.target, findings)
        elif repair is None or not plan.host.deployed:
            found.left.append(finding)
        elif repair.action == "fix":
            found.records.append(finding.message)
        elif repair.action == "restart":
            found.restarts.append(repair.target)
        elif reason := _why_no_deploy(changes):
            found.left.append(finding)
            found.withheld = reason
        else:
            found.deploying.add(repair.action)
    found.doubts = [one for one in findings if one.status == "unknown" and one.check == "extensions.locks"]

    found.steps = [f"remove the stale lock {path}" for path in found.locks]
    found.steps += [f"fix its records: {message}" for message in found.records]
    if rebuilding := sorted(found.deploying - {"restore"}):
        found.steps += [f"{action.replace(' ', ' the ')}, and restart the services" for action in rebuilding]
        found.restarts = []
    elif found.deploying and changes:
        found.steps += [step for step in changes.steps() if step not in found.steps]
        found.restarts = [service for service in found.restarts if service not in changes.starts]
    found.restarts = list(dict.fromkeys(found.restarts))
    found.steps += [f"restart {service}" for service in found.restarts]
    return found
