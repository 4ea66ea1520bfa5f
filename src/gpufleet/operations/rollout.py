"""What all hosts of one pyinfra run share: one survey and one plan."""

from functools import cache
from typing import Any

from gevent.lock import Semaphore
from pyinfra.api import State
from pyinfra.context import ctx_state

from gpufleet.agent.common import Failure
from gpufleet.operations.guard import fleet_of, usage_errors_exit
from gpufleet.operations.wheels import Wheels
from gpufleet.plan.build import make_plan
from gpufleet.plan.changes import Changes
from gpufleet.probe.remote import Remote
from gpufleet.probe.sizing import learn_sizes
from gpufleet.probe.survey import PROBE_SECONDS, survey

_first_host = Semaphore()


class Rollout:
    def __init__(self, state: State) -> None:
        self.state = state
        self.fleet = fleet_of(state)
        self.remotes = {host.name: Remote(host) for host in state.inventory}
        self.targets = {host.name for host in state.active_hosts if self.fleet.hosts[host.name].deployed}
        lost = {host.name for host in state.failed_hosts}
        names = [name for name in self.fleet.with_addressed(self.targets) if name not in lost]
        # More patient than a validation: a host that is being deployed to is often busy.
        snapshots, self.failures = survey(self.fleet, self.remotes, names, 2 * PROBE_SECONDS)
        learn_sizes(self.fleet, {name: snapshots[name] for name in self.targets if name in snapshots})
        self.plan = make_plan(self.fleet, snapshots)
        self.wheels = Wheels(self.fleet.workspace, self.plan, self.remotes)
        self.unswitched: set[str] = set()
        self._unawaited: list[str] = []

    def changes(self, name: str) -> Changes:
        found = Changes.of(self.plan[name], self.fleet.workspace)
        assert found
        return found

    def release_for(self, name: str) -> dict[str, Any] | None:
        """If a model's size could not be learnt before its download, the host is planned again now that it can."""
        plan, changes = self.plan[name], self.changes(name)
        if not any(
            one.cards and one.sizes[ref].error for one in plan.services for ref in changes.models if ref in one.sizes
        ):
            return plan.release
        found, failures = survey(self.fleet, self.remotes, [name], 2 * PROBE_SECONDS)
        for failure in failures.values():
            raise failure
        snapshots = {host: one.snapshot for host, one in self.plan.items() if one.snapshot}
        snapshots[name] = changes.snapshot.model_copy(deep=True)
        for key, state in snapshots[name].models.items():
            state.size = found[name].models[key].size if key in found[name].models else None
        sized = make_plan(self.fleet, snapshots)[name]
        for problem in sized.problems:
            raise Failure(problem.message, f"{problem.fix} No service was touched.")
        return sized.release

    def ready_to_wait(self, name: str) -> list[str]:
        """Under --serial a worker's turn may come before its controller's. Its wait is then put off until that."""
        coming = self.unswitched - {host.name for host in self.state.failed_hosts}
        self._unawaited.append(name)
        ready = [
            host
            for host in self._unawaited
            if not any(
                peer.host in coming for one in self.plan[host].services for peer in one.spec.waits_for(one.callees)
            )
        ]
        self._unawaited = [host for host in self._unawaited if host not in ready]
        return ready


_rollout = cache(Rollout)


def current_rollout() -> Rollout:
    """pyinfra runs a deploy once for each host, all at once. The first to get here does the work."""
    with _first_host, usage_errors_exit():
        return _rollout(ctx_state.get())
