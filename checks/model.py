"""Weights and archives."""

from collections.abc import Iterator

from gpufleet.plan.changes import missing_sources
from gpufleet.services.base import GpuService, Placed
from gpufleet.validation import Finding, Host, blocked, check, fail, ok, skip
from gpufleet.validation.findings import Repair


@check("model.files", services=[GpuService], reads=["models"])
def files_are_whole(host: Host, service: Placed) -> Iterator[Finding]:
    """Weights and archives are present, whole and permitted.

    The services' user can read them.
    """
    if service.managed and host.snapshot.stack is None and (cause := host.fault(service, "stack.packages")):
        yield blocked(cause)  # nothing was ever deployed
        return
    archives = service.spec.archives(host.workspace) if service.managed else []
    keys = [ref.label for ref in service.spec.model_refs()] + [archive.file for archive in archives]
    states = {key: host.snapshot.models[key] for key in keys if key in host.snapshot.models}
    faulty = next((state for state in states.values() if state.fault), None)
    if problem := next((problem for archive in archives for problem in missing_sources(archive)), None):
        yield fail(f"{service.name}: {problem.message}", problem.fix)
    elif faulty:
        fix = (
            host.restore_file() if faulty.replace else "Mend the files on the host, or correct model in the inventory."
        )
        finding = fail(f"{service.name}: {faulty.fault}", fix)
        yield finding.mended_by(Repair("restore")) if faulty.replace and not host.snapshot.deep else finding
    elif states:
        yield ok(f"{service.name}: whole and readable: {', '.join(states)}")
    else:
        yield skip(f"{service.name}: the inventory names no folder of its models")
