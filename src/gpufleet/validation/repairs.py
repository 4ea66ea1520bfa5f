"""Which of a validation's failures can be fixed safely, and how."""

import json
from dataclasses import dataclass, field

from gpufleet.agent.core.disk import digest_of
from gpufleet.agent.protocol.releases import ServiceEntry
from gpufleet.plan.changes import Changes
from gpufleet.plan.model import HostPlan, StackPlan
from gpufleet.plan.refusals import missing_inputs, refusals
from gpufleet.snapshot.host import Snapshot
from gpufleet.validation.engine import Validation
from gpufleet.validation.findings import Finding


@dataclass
class HostRepairs:
    plan: HostPlan
    build_locks: list[str] = field(default_factory=list)
    records: list[str] = field(default_factory=list)
    deploying: bool = False
    rebuilds: dict[StackPlan, bool] = field(default_factory=dict)
    """The stacks to build anew, each with whether its ops are compiled again too."""
    restarts: list[str] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    left: list[Finding] = field(default_factory=list)
    doubts: list[Finding] = field(default_factory=list)
    """The build locks that may or may not be stale."""
    withheld: str | None = None
    """Why what a deploy would fix is left."""


def _has_new_firewall(changes: Changes) -> bool:
    walls = [wall and wall.to_json() for wall in (changes.plan.firewall, changes.snapshot.firewall)]
    return walls[0] != walls[1] and not changes.snapshot.state.damaged("firewall")


def _replaced_ids(plan: HostPlan, snapshot: Snapshot) -> dict[str, str] | None:
    """Map each planned stack to the deployed one. None if more differs than new GPUs or a new CPU explain."""
    released = (snapshot.release.stack, *snapshot.release.stacks) if snapshot.release else ()
    ids = {}
    for stack in (stack for stack in plan.stacks.values() if stack.id not in released and stack is not plan.tools):
        old, build = plan.installed(stack), stack.build
        if not old or (old.lock_digest, old.build.accelerator, old.build.ops) != (
            stack.lock.digest,
            build.accelerator,
            build.ops,
        ):
            return None
        ids[stack.id] = old.id
    return ids


def _digest_with(entry: ServiceEntry, ids: dict[str, str]) -> str:
    """Return the digest that a service would have in the deployed stacks."""
    if not ids:
        return entry["digest"]
    reloaded = entry["reload"]["files"] if "reload" in entry else []
    texts = json.dumps(
        [entry["definition"], {name: text for name, text in entry["files"].items() if name not in reloaded}]
    )
    for new, old in ids.items():
        texts = texts.replace(new, old)
    return digest_of(json.loads(texts))


def _has_new_settings(changes: Changes) -> bool:
    """Whether a deploy would do more than put back what was deployed."""
    snapshot, release = changes.snapshot, changes.plan.release
    # Where the records are lost, each service's digest still covers its stack.
    lost = snapshot.state.damaged("release", "stack") and snapshot.services
    ids = {} if lost else _replaced_ids(changes.plan, snapshot)
    if not release or ids is None or _has_new_firewall(changes):
        return True
    planned = {entry["name"]: _digest_with(entry, ids) for entry in release["services"]}
    return planned != {name: seen.digest for name, seen in snapshot.services.items()}


def _why_no_deploy(changes: Changes | None) -> str | None:
    if changes is None or _has_new_settings(changes):
        return "the inventory, the GPUs or gpufleet changed since the deploy, which is for `invoke deploy` to apply"
    return next((problem.message for problem in [*refusals(changes), *missing_inputs(changes)]), None)


def _waiters(plan: HostPlan, lock: str, findings: list[Finding]) -> list[str]:
    """The unwell services whose cache holds the build lock. Once it is gone they would fail, not go on."""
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
    """On an unmanaged host, only stale build locks are removed."""
    plan = validation.plan[name]
    found, changes = HostRepairs(plan), Changes.of(plan, validation.fleet.workspace)
    for finding in (finding for finding in findings if finding.status == "fail"):
        repair = finding.repair
        if repair and repair.action == "unlock":
            found.build_locks.append(repair.target)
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
            found.deploying = True
            if repair.action != "restore" and (stack := plan.stacks.get(repair.target) or plan.torch_stack):
                found.rebuilds[stack] = found.rebuilds.get(stack, False) or repair.action == "rebuild ops"
    found.doubts = [one for one in findings if one.status == "unknown" and one.check == "extensions.locks"]

    found.steps = [f"remove the stale lock {path}" for path in found.build_locks]
    found.steps += [f"fix its records: {message}" for message in found.records]
    for stack, with_ops in found.rebuilds.items():
        names = [service.name for service in plan.services_on(stack)]
        what = f"the ops of {stack.lock.name}" if with_ops else f"the stack {stack.lock.name}"
        found.steps.append(f"rebuild {what}, and restart {', '.join(names) or 'nothing'}")
        found.restarts = [service for service in found.restarts if service not in names]
    if found.deploying and changes:
        found.steps += [step for step in changes.steps() if step not in found.steps]
        found.restarts = [service for service in found.restarts if service not in changes.starts]
    found.restarts = list(dict.fromkeys(found.restarts))
    found.steps += [f"restart {service}" for service in found.restarts]
    return found
