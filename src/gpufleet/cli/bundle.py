"""bundle: gather packages and models for hosts without internet."""

from collections import defaultdict

from gpufleet.cli.context import Context
from gpufleet.errors import UsageError, suggest
from gpufleet.fleet.host import FleetHost
from gpufleet.plan.gathering import has_choice, locks_for
from gpufleet.settings import in_workspace
from gpufleet.stacks.bundle import Bundle

DEFAULT_FOLDER = "bundle"


def bundle(inventory: str, limit: str | None, output: str | None, stack: str | None) -> int:
    context = Context(inventory, limit)
    fleet = context.fleet
    hosts = [fleet.hosts[name] for name in context.hosts if fleet.hosts[name].settings.managed]
    if not hosts:
        raise UsageError("there is nothing to gather: these hosts are unmanaged")
    asked = [name.strip() for name in stack.split(",")] if stack else []
    for name in set(asked) - set(fleet.locks):
        raise UsageError(f"there is no stack {name!r}\n  fix: {suggest(name, fleet.locks)}")
    offline = [host for host in hosts if host.settings.bundle]
    by_folder: dict[str, list[FleetHost]] = defaultdict(list)
    for host in hosts if output or not offline else offline:
        by_folder[output or host.settings.bundle or DEFAULT_FOLDER].append(host)

    for folder, served in by_folder.items():
        target = Bundle(in_workspace(context.workspace, folder))
        # Models first: a mistyped name should not cost the stack's download before it shows.
        models = {ref: host for host in served for spec in host.services.values() for ref in spec.model_refs()}
        for ref, host in models.items():
            if ref.from_hub:
                target.add_model(ref, fleet.download_env(host, starting="MODELSCOPE_"))
        for lock in {lock.digest: lock for host in served for lock in locks_for(fleet, host, asked)}.values():
            target.add_stack(lock)
        unset = any(host.settings.bundle != folder for host in served)
        print(
            f"{folder} is complete." + (f' Hosts install from it when they have "bundle": "{folder}".' if unset else "")
        )
    if not asked and any(has_choice(fleet, host) for host in offline or hosts):
        print('For "auto" it has the newest stack. If `invoke plan` names an older one, add that with --stack.')
    return 0
