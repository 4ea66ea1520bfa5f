"""key."""

from gpufleet.agent.core.common import HostError
from gpufleet.cli.context import Context, report
from gpufleet.cli.installed import narrow
from gpufleet.errors import UsageError
from gpufleet.services.base import MakesKeys, of_kind
from gpufleet.transport.snapshots import PROBE_SECONDS
from gpufleet.validation.run import run_trials


def key(inventory: str, limit: str | None, service: str | None, kind: str, renew: bool) -> int:
    context = Context(inventory, limit)
    narrow(context, service)
    declared = context.fleet.services
    context.hosts = [name for name in context.hosts if any(isinstance(one.spec, MakesKeys) for one in declared[name])]
    plan, failures = context.plan(with_peers=False)
    instances = [one for name in context.hosts for one in of_kind(plan[name].services, MakesKeys)]
    chosen = [one for one in instances if service in (None, one.name)]
    if len(chosen) != 1:
        choices = "".join(f"\n  --limit {one.host} --service {one.name}" for one in instances)
        raise UsageError(
            f"choose one TorchServe instance:{choices}" if choices else "there is no such TorchServe instance"
        )
    trials = {one: one.spec.key_trial(one, kind, renew) for one in chosen}
    if not failures:
        results, failures = run_trials(context.remotes, trials, PROBE_SECONDS)
        for one, result in results.items():
            if result["error"] or not result["key"]:
                failures[one.host] = HostError(f"{one.name}: {result['error'] or 'it has no keys'}", "invoke status")
            else:
                print(result["key"])
    return report(failures)
