"""A validation from end to end: probe, plan, try, check."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any, TypeVar

from gpufleet.agent import trials as agent_trials
from gpufleet.agent.core.common import HostError
from gpufleet.agent.trials import GRACE_SECONDS
from gpufleet.fleet.fleet import Fleet, InventoryError
from gpufleet.fleet.host import InventoryIssue
from gpufleet.graphs import reached
from gpufleet.plan.build import make_plan
from gpufleet.plan.commits import CHECK as COMMITS
from gpufleet.plan.model import Plan
from gpufleet.services.base import PlannedService, Trial
from gpufleet.settings import Invalid
from gpufleet.transport.remote import Remote, on_each
from gpufleet.transport.replicas import collect_replicas
from gpufleet.transport.snapshots import collect_snapshots
from gpufleet.validation.causes import with_causes
from gpufleet.validation.deep import deep_rounds
from gpufleet.validation.engine import Validation
from gpufleet.validation.findings import Finding
from gpufleet.validation.registry import Check

Key = TypeVar("Key")
ServiceTrials = dict[tuple[PlannedService, str], Trial]
# Only these need the deep probe, which reads every file of the stack and the models.
CHECKSUMMED = {"stack.packages", "extensions.abi", "model.files"}


def _asked(service: PlannedService, hosts: Collection[str], selected: Collection[str]) -> set[str]:
    """A worker outside the limit is tried too, so that its fault is not blamed on the API that calls it."""
    readers = [one for one in [service, *service.clients] if one.host in hosts]
    wanted = {check for one in readers for check in selected if check not in one.ignored}
    return wanted.difference(service.ignored)


def _is_read(service: PlannedService, trial: Trial) -> bool:
    return any(check not in one.ignored for one in [service, *trial.also_for] for check in trial.checks)


def _of_services(plan: Plan, trials_of: Callable[[PlannedService], dict[str, Trial]]) -> ServiceTrials:
    found: ServiceTrials = {}
    for service in (service for host in plan.values() for service in host.services if service.examined):
        try:
            trials = trials_of(service)
        except Invalid as error:
            raise InventoryError([InventoryIssue(service.host, service.name, str(error), error.fix)]) from None
        found |= {(service, label): trial for label, trial in trials.items() if plan[trial.on].snapshot}
    return found


def plan_trials(plan: Plan, hosts: Collection[str], selected: Collection[str]) -> ServiceTrials:
    def trials_of(service: PlannedService) -> dict[str, Trial]:
        looks = {label: trial for label, trial in service.spec.trials(service).items() if _is_read(service, trial)}
        return looks | service.spec.model_trials(service, _asked(service, hosts, selected))

    return _of_services(plan, trials_of)


def later_trials(
    plan: Plan, hosts: Collection[str], selected: Collection[str], results: Mapping[Any, dict[str, Any]]
) -> ServiceTrials:
    def trials_of(service: PlannedService) -> dict[str, Trial]:
        asked = _asked(service, hosts, selected) if service.host in hosts else set()
        return service.spec.later_trials(service, asked, lambda other, label: results.get((other, label)))

    return _of_services(plan, trials_of)


def site_commands(
    plan: Plan, hosts: Collection[str], checks: Mapping[str, Check], deep: bool, selected: Collection[str]
) -> dict[tuple[str, str], Trial]:
    """Those of the selected checks, and of the checks that they need."""
    wanted = reached(selected, lambda one: checks[one].needs if one in checks else ())
    due = [check for check in checks.values() if check.command and check.id in wanted and (deep or not check.deep)]
    return {
        (name, check.id): Trial(name, "shell.run", {"command": check.command}, check.timeout)
        for name in hosts
        for check in due
        if plan[name].snapshot and check.id not in plan[name].host.settings.ignore_checks
    }


def run_trials(
    remotes: Mapping[str, Remote], trials: Mapping[Key, Trial], timeout: float
) -> tuple[dict[Key, dict[str, Any]], dict[str, HostError]]:
    """One command on each host that has something to try."""
    keys = list(trials)
    by_host: dict[str, dict[str, Any]] = defaultdict(dict)
    for index, trial in enumerate(trials.values()):
        by_host[trial.on][str(index)] = trial.to_json()

    def attempt(name: str) -> Any:
        longest = max(trial["timeout"] for trial in by_host[name].values())
        return remotes[name].call(agent_trials.run, longest + GRACE_SECONDS + timeout)(trials=by_host[name])

    replies, failures = on_each(by_host, attempt)
    return {keys[int(index)]: result for reply in replies.values() for index, result in reply.items()}, failures


def validate(
    fleet: Fleet,
    remotes: Mapping[str, Remote],
    checks: Mapping[str, Check],
    hosts: Mapping[str, Hashable],
    selected: Collection[str],
    deep: bool,
    timeout: float,
) -> tuple[list[Finding], Validation]:
    """With `deep`, the hosts whose values are equal join in one all-reduce."""
    checksummed = CHECKSUMMED & set(selected) if deep else set()
    thorough = [name for name in hosts if checksummed.difference(fleet.hosts[name].settings.ignore_checks)]
    names = fleet.with_peers(hosts)
    snapshots, unreachable = collect_snapshots(fleet, remotes, names, timeout, deep=thorough, validated=hosts)
    compared = {
        name: snapshots[name]
        for name in hosts
        if name in snapshots and COMMITS in selected and COMMITS not in fleet.hosts[name].settings.ignore_checks
    }
    plan = make_plan(fleet, snapshots, collect_replicas(fleet, remotes, compared, names, timeout, to_compare=True))
    commands: dict[Any, Trial] = site_commands(plan, hosts, checks, deep, selected)
    results: dict[Any, dict[str, Any]] = {}
    made: dict[Any, Trial] = {}

    def rounds() -> Iterator[Mapping[Any, Trial]]:
        yield {**plan_trials(plan, hosts, selected), **commands}
        yield later_trials(plan, hosts, selected, results)
        yield from deep_rounds(plan, hosts, selected, timeout) if deep else []

    for trials in rounds():
        found, lost = run_trials(
            remotes, {key: one for key, one in trials.items() if one.on not in unreachable}, timeout
        )
        results |= found
        made |= trials
        unreachable |= lost
    validation = Validation(fleet, plan, checks, unreachable, results, made, deep)
    return with_causes(validation.findings(hosts, selected), validation, remotes, timeout), validation
