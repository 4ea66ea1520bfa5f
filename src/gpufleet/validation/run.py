"""A validation from end to end: probe, plan, try, check."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from typing import Any, TypeVar

from gpufleet.agent.core.common import HostError
from gpufleet.agent.protocol.releases import TrialCall
from gpufleet.agent.protocol.results import Result
from gpufleet.agent.trials import GRACE_SECONDS, run
from gpufleet.fleet.fleet import Fleet
from gpufleet.plan.build import make_plan
from gpufleet.plan.commits import CHECK as COMMITS
from gpufleet.services.base import Trial
from gpufleet.transport.remote import Remote, on_each
from gpufleet.transport.replicas import collect_replicas
from gpufleet.transport.snapshots import collect_snapshots
from gpufleet.validation.causes import with_causes
from gpufleet.validation.counters import note_counters
from gpufleet.validation.engine import Validation
from gpufleet.validation.findings import Finding
from gpufleet.validation.load.outcome import Load
from gpufleet.validation.registry import Check
from gpufleet.validation.rounds import Round, TrialKey, rounds

Key = TypeVar("Key")
R = TypeVar("R", bound=Result)
# Only these need the deep probe, which reads every file of the stack and the models.
CHECKSUMMED = {"stack.packages", "extensions.abi", "model.files"}


def run_trials(
    remotes: Mapping[str, Remote], trials: Mapping[Key, Trial[R]], timeout: float
) -> tuple[dict[Key, R], dict[str, HostError]]:
    """Make the trials, with one command on each host that has any. Return the results, and the hosts that failed."""
    keys = list(trials)
    by_host: dict[str, dict[str, TrialCall]] = defaultdict(dict)
    for index, trial in enumerate(trials.values()):
        by_host[trial.on][str(index)] = trial.to_json()

    def attempt(name: str) -> dict[str, Any]:
        longest = max(trial["timeout"] for trial in by_host[name].values())
        return remotes[name].call(run, longest + GRACE_SECONDS + timeout)(trials=by_host[name])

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
    load: Load | None = None,
) -> tuple[list[Finding], Validation]:
    """Validate `hosts`. Those whose values are equal make their joint trials, such as an all-reduce, together."""
    checksummed = CHECKSUMMED & set(selected) if deep else set()
    thorough = [name for name in hosts if checksummed.difference(fleet.hosts[name].settings.ignore_checks)]
    names = fleet.with_peers(hosts)
    snapshots, unreachable = collect_snapshots(fleet, remotes, names, timeout, deep=thorough, validated=hosts)
    rises = note_counters(fleet.workspace, {name: snapshots[name] for name in hosts if name in snapshots}, selected)
    compared = {
        name: snapshots[name]
        for name in hosts
        if name in snapshots and COMMITS in selected and COMMITS not in fleet.hosts[name].settings.ignore_checks
    }
    plan = make_plan(fleet, snapshots, collect_replicas(fleet, remotes, compared, names, timeout, to_compare=True))
    results: dict[TrialKey, Any] = {}
    made: Round = {}
    for trials in rounds(plan, checks, hosts, selected, deep, timeout, results):
        found, lost = run_trials(
            remotes, {key: one for key, one in trials.items() if one.on not in unreachable}, timeout
        )
        results |= found
        made |= trials
        unreachable |= lost
    validation = Validation(fleet, plan, checks, unreachable, results, made, deep, rises, load)
    return with_causes(validation.findings(hosts, selected), validation, remotes, timeout), validation
