"""Weights and archives."""

from collections.abc import Iterator

from gpufleet.agent.core.model_manifest import is_commit
from gpufleet.plan.commits import commit_on
from gpufleet.plan.loading import has_loaded
from gpufleet.plan.refusals import missing_sources
from gpufleet.services.base import GpuService, PlannedService, archives_of
from gpufleet.services.language import LanguageService
from gpufleet.settings import ModelRef
from gpufleet.validation import Finding, Host, blocked, check, fail, ok, skip, unknown, warn
from gpufleet.validation.findings import Repair
from gpufleet.validation.registry import PLAN


@check("model.files", services=[GpuService], reads=["models"])
def files_are_whole(host: Host, service: PlannedService) -> Iterator[Finding]:
    """Weights and archives are present, whole and permitted.

    The services' user can read them.
    """
    stack = host.plan.stack_of(service)
    if (
        service.managed
        and not (stack and host.plan.installed(stack))
        and (cause := host.fault(service, "stack.packages"))
    ):
        yield blocked(cause)  # nothing was ever deployed
        return
    archives = archives_of(service.spec, host.workspace) if service.managed else []
    keys = [ref.label for ref in service.spec.model_refs()] + [archive.file for archive in archives]
    states = {key: host.snapshot.models[key] for key in keys if key in host.snapshot.models}
    faulty = next((state for state in states.values() if state.fault), None)
    if problem := next((problem for archive in archives for problem in missing_sources(archive)), None):
        yield fail(f"{service.name}: {problem.message}", problem.fix)
    elif faulty:
        fix = host.restore_file() if faulty.replace else "Fix the files on the host, or correct model in the inventory."
        finding = fail(f"{service.name}: {faulty.fault}", fix)
        yield finding.with_repair(Repair("restore")) if faulty.replace and not host.snapshot.deep else finding
    elif states:
        yield ok(f"{service.name}: whole and readable: {', '.join(states)}")
    else:
        yield skip(f"{service.name}: the inventory names no folder of its models")


@check("model.loadable", services=[LanguageService], needs=[PLAN], reads=["models"])
def stack_can_load_it(host: Host, service: PlannedService) -> Iterator[Finding]:
    """The stack knows the model's architecture, and it and the GPUs can run its quantization.

    See [what is refused](gpus.md#whether-the-stack-can-load-it). A service that runs with the model passes.
    """
    size, lock = next(iter(service.sizes.values())), service.lock
    if lock is None:
        yield skip(f"{service.name}: it does not run on a stack of gpufleet's")
    elif has_loaded(service, host.plan, host.occupancy):
        yield ok(f"{service.name}: {lock.name} has loaded its model")
    elif doubts := list(service.spec.obstacles(service, service.gpus, lock)):
        yield warn(f"{service.name}: {doubts[0].message}", doubts[0].fix)
    elif lock.version_of("transformers") is None:
        yield skip(f"{service.name}: {lock.name} does not load models with transformers")
    elif size.family and lock.transformers:
        yield ok(f"{service.name}: nothing in the config of this {size.family} model keeps {lock.name} from it")
    elif cause := host.fault(service, "stack.packages", "model.files", "service.running", "service.config"):
        yield blocked(cause)
    else:
        yield unknown(f"whether {lock.name} can load the model of {service.name} is unknown: its config does not tell")


def _compared(host: Host, service: PlannedService, ref: ModelRef) -> Finding:
    commit, replicas = commit_on(host.snapshot, ref), host.plan.replicas[ref]
    if commit is None:
        cause = host.fault(service, "model.files")
        return blocked(cause) if cause else unknown(f"{service.name}: no commit of {ref.label} is recorded")
    said = f"{service.name}: {ref.label} is at commit {commit}"
    if is_commit(ref.revision) and commit != ref.revision:
        folder = host.snapshot.layout.model(ref.id, ref.revision).parent
        return fail(said, fix=f"Correct `revision`, or see what has changed {folder}.")
    others = {other: hosts for other, hosts in replicas.by_commit.items() if other != commit}
    if any(len(hosts) >= len(replicas.by_commit[commit]) for hosts in others.values()):
        elsewhere = "; ".join(f"at {other} on {', '.join(hosts)}" for other, hosts in others.items())
        return fail(f"{said}, but {elsewhere}", fix="Set `revision` to the commit to serve, then: invoke deploy")
    peers = len(replicas.by_commit[commit]) - 1
    unasked = [] if is_commit(ref.revision) else replicas.unasked
    return ok(said + f", as on {peers} more" * bool(peers) + f"; {', '.join(unasked)} did not tell" * bool(unasked))


@check("model.commit", services=[GpuService], reads=["models"])
def replicas_have_one_commit(host: Host, service: PlannedService) -> Iterator[Finding]:
    """Hosts with the same `model` and `revision` have the same commit.

    It fails on those that are outside the largest group, and on all where two are as large.
    """
    refs = [ref for ref in service.spec.model_refs() if ref in host.plan.replicas]
    yield from (_compared(host, service, ref) for ref in refs)
    if not refs:
        yield skip(f"{service.name}: gpufleet downloads no model for it")
