"""Which trials a validation makes, and which of them run at the same time."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any

from gpufleet.fleet.fleet import InventoryError
from gpufleet.fleet.host import InventoryIssue
from gpufleet.graphs import reached
from gpufleet.plan.model import HostPlan, Plan
from gpufleet.services.base import Label, PlannedService, Trial, is_kind
from gpufleet.services.language import AnswersPrompts
from gpufleet.services.openai import OpenAIFront
from gpufleet.settings import Invalid
from gpufleet.validation.registry import Check

# A service or a host's name, and a label.
TrialKey = tuple[PlannedService | str, Label]
Round = dict[TrialKey, Trial]


def _asked(service: PlannedService, hosts: Collection[str], selected: Collection[str]) -> set[str]:
    """A backend is tried for its front's sake too, so that its fault is not blamed on the front."""
    readers = [one for one in [service, *service.clients] if one.host in hosts]
    wanted = {check for one in readers for check in selected if check not in one.ignored}
    fronts = {one.spec.generate_check for one in readers if isinstance(one.spec, OpenAIFront)}
    if isinstance(service.spec, AnswersPrompts) and fronts & wanted:
        wanted.add(service.spec.generate_check)
    return wanted.difference(service.ignored)


def _is_read(service: PlannedService, trial: Trial) -> bool:
    readers = [service, *trial.also_for]
    return not trial.read_by or any(check not in one.ignored for one in readers for check in trial.read_by)


def _of_services(plan: Plan, trials_of: Callable[[PlannedService], Iterable[Trial]]) -> Round:
    found: Round = {}
    for service in (service for host in plan.values() for service in host.services if service.examined):
        try:
            found |= {(service, trial.label): trial for trial in trials_of(service) if plan[trial.on].snapshot}
        except Invalid as error:
            raise InventoryError([InventoryIssue(service.host, service.name, str(error), error.fix)]) from None
    return found


def _of_hosts(trials: Iterable[Trial]) -> Round:
    return {(trial.on, trial.label): trial for trial in trials}


def _due_checks(host: HostPlan, checks: Mapping[str, Check], selected: Collection[str]) -> set[str]:
    """The selected checks and those that they rest on, but for those that the host ignores."""
    ignored = host.host.settings.ignore_checks

    def rests_on(check_id: str) -> list[str]:
        return [*checks[check_id].needs, *checks[check_id].consults] if check_id in checks else []

    return set(reached(set(selected).difference(ignored), rests_on)).difference(ignored)


def _in_turns(trials: Round) -> Iterator[Round]:
    """First all that may run together. Then those that run alone, one on each host at a time."""
    turns: dict[int, Round] = defaultdict(dict)
    taken: Counter[str] = Counter()
    for key, trial in trials.items():
        taken[trial.on] += trial.alone
        turns[taken[trial.on] if trial.alone else 0][key] = trial
    return (turns[turn] for turn in sorted(turns))


def rounds(
    plan: Plan,
    checks: Mapping[str, Check],
    hosts: Mapping[str, Hashable],
    selected: Collection[str],
    deep: bool,
    timeout: float,
    results: Mapping[TrialKey, Any],
) -> Iterator[Round]:
    """Yield the trials, a round at a time. The caller adds a round's results to `results` before it takes the next.

    The hosts whose values in `hosts` are equal make their joint trials together.
    """
    bringing = [check for check in checks.values() if (check.trials or check.joint_trials) and (deep or not check.deep)]
    due = {name: _due_checks(plan[name], checks, selected) for name in hosts if bringing and plan[name].snapshot}

    def hosts_of(check: Check) -> list[HostPlan]:
        return [plan[name] for name in due if check.id in due[name]]

    def brought_by(check: Check) -> Round:
        return _of_hosts(trial for host in hosts_of(check) if check.trials for trial in check.trials(host))

    def own_trials(service: PlannedService) -> Iterator[Trial]:
        yield from (trial for trial in service.spec.trials(service) if _is_read(service, trial))
        yield from service.spec.model_trials(service, _asked(service, hosts, selected))

    def relay_trials(service: PlannedService) -> Iterable[Trial]:
        if service.host in hosts and is_kind(service, OpenAIFront):
            return service.spec.relay_trials(service, _asked(service, hosts, selected), lambda *key: results.get(key))
        return ()

    # The trials of deep checks start torch, so each check has the GPUs and the memory to itself.
    apart = [check for check in bringing if check.deep and not check.command]
    first = _of_services(plan, own_trials)
    for check in (check for check in bringing if check not in apart):
        first |= brought_by(check)
    yield from _in_turns(first)
    yield from _in_turns(_of_services(plan, relay_trials))
    for check in apart:
        yield from _in_turns(brought_by(check))
    for check in bringing:
        if check.joint_trials:
            joined = defaultdict(list)
            for host in hosts_of(check):
                joined[hosts[host.host.name]].append(host)
            yield from _in_turns(
                _of_hosts(one for some in joined.values() for one in check.joint_trials(some, timeout))
            )
