"""key."""

from gpufleet.agent.core.common import HostError
from gpufleet.cli.context import Context, report
from gpufleet.cli.installed import narrow
from gpufleet.errors import UsageError
from gpufleet.transport.snapshots import PROBE_SECONDS
from gpufleet.validation.run import run_trials


def key(inventory: str, limit: str | None, service: str | None, kind: str) -> int:
    context = Context(inventory, limit)
    narrow(context, service)
    context.hosts = [name for name in context.hosts if any(one.spec.makes_keys for one in context.fleet.services[name])]
    plan, failures = context.plan(with_peers=False)
    trials = {
        (one, kind): trial
        for name in context.hosts
        for one in plan[name].services
        if service in (None, one.name) and (trial := one.spec.key_trial(one, kind))
    }
    if len(trials) != 1:
        instances = [one for name in context.hosts for one in plan[name].services if one.spec.makes_keys]
        choices = "".join(f"\n  --limit {one.host} --service {one.name}" for one in instances)
        raise UsageError(
            f"choose one TorchServe instance:{choices}" if choices else "there is no such TorchServe instance"
        )
    if not failures:
        results, failures = run_trials(context.remotes, trials, PROBE_SECONDS)
        for (one, _), result in results.items():
            if result["error"] or not result["key"]:
                failures[one.host] = HostError(f"{one.name}: {result['error'] or 'it has no keys'}", "invoke status")
            else:
                print(result["key"])
    return report(failures)
