"""The installed packages."""

from collections.abc import Iterator

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from gpufleet.agent.core.fingerprint import RECORD
from gpufleet.plan.model import StackPlan
from gpufleet.snapshot.stacks import Environment, Proof
from gpufleet.validation import Finding, Host, blocked, check, fail, ok, skip
from gpufleet.validation.findings import Repair
from gpufleet.validation.registry import PLAN
from gpufleet.validation.stacks import rebuild_by_hand

# In an environment of unknown history, a conflict elsewhere is common and mostly harmless.
SERVING_PACKAGES = {"torch", "torchvision", "deepspeed", "deepspeed-mii", "transformers", "fschat", "torchserve"}


def _conflicts(environment: Environment) -> Iterator[str]:
    packages = {canonicalize_name(package.name): package for package in reversed(environment.packages)}
    python = {"python_full_version": environment.python, "python_version": environment.python.rpartition(".")[0]}
    markers = python | {"extra": "", "sys_platform": "linux", "platform_system": "Linux"}
    for name in sorted(SERVING_PACKAGES & packages.keys()):
        for text in packages[canonicalize_name(name)].requires:
            try:
                wanted = Requirement(text)
            except InvalidRequirement:
                continue
            found = packages.get(canonicalize_name(wanted.name))
            if wanted.marker and not wanted.marker.evaluate(markers):
                continue
            if found is None or not wanted.specifier.contains(found.version, prereleases=True):
                yield f"{name} needs {wanted.name}{wanted.specifier}, which is {found.version if found else 'missing'}"


def _failed_imports(proof: Proof | None) -> list[str]:
    return [f"{name} does not import: {error}" for name, error in (proof.imports if proof else {}).items()]


def _unmanaged_packages(host: Host) -> Finding:
    environment = host.snapshot.environment
    if environment is None:
        return skip("the inventory names no python for this unmanaged host")
    if environment.missing:
        return fail(f"there is no program {host.settings.python}", fix="Correct python in the inventory.")
    if faults := [*_conflicts(environment), *_failed_imports(environment.proof)]:
        return fail("; ".join(faults[:5]), fix=f"Install matching versions with {host.settings.python} -m pip.")
    serving = sorted(SERVING_PACKAGES & {canonicalize_name(package.name) for package in environment.packages})
    if not serving:
        return ok(f"{host.settings.python} runs, and has no torch or other serving package")
    return ok(f"the requirements of {', '.join(serving)} are met")


def _absent(host: Host, planned: StackPlan) -> Finding:
    release = host.snapshot.release
    if cause := host.fault(host.name, "host.state"):
        return blocked(cause)
    if release and planned.id in (release.stack, *release.stacks):
        record = host.snapshot.layout.stacks / planned.id / RECORD
        return fail(f"{record} is missing", fix=host.deploy_again()).with_repair(Repair("restore", planned.id))
    if release and planned is host.plan.tools:
        return skip("the next deploy installs it, and until then supervisord comes from the host's own stack")
    what = "no stack is current" if planned is host.plan.stack else f"the stack {planned.lock.name} is not in use"
    return fail(f"{what} in {host.snapshot.layout.prefix}", fix=host.deploy_again())


@check("stack.packages", needs=[PLAN], reads=["stack", "stacks", "environment"], per="stack")
def packages_equal_lock(host: Host, planned: StackPlan | None) -> Iterator[Finding]:
    """The packages of each stack equal its lock, import, and agree with each other.

    On an unmanaged host, the serving packages have what they require.
    """
    if planned is None:
        yield _unmanaged_packages(host)
    elif (installed := host.plan.installed(planned)) is None:
        yield _absent(host, planned)
    elif installed.lock_digest != planned.lock.digest:
        message = f"{installed.id} was not built from the present lock of {planned.lock.name}"
        yield fail(message, fix=host.deploy_again())
    elif faults := [change.message for change in installed.changes]:
        repair = Repair("rebuild stack" if host.snapshot.deep else "restore", planned.id)
        more = f"; and {len(faults) - 5} more" if faults[5:] else ""
        yield fail("; ".join(faults[:5]) + more, fix=host.restore_file()).with_repair(repair)
    elif faults := _failed_imports(installed.proof):
        fix = rebuild_by_hand(host.plan, planned, host.deploy_again())
        yield fail("; ".join(faults), fix).with_repair(Repair("rebuild stack", planned.id))
    elif not installed.count:
        yield ok(f"the programs of {installed.name} are as they were installed")
    else:
        yield ok(
            f"{installed.count} packages equal the lock of {installed.name}{', and import' * bool(installed.proof)}"
        )
