"""What all hosts of one pyinfra run share: one survey and one plan."""

from datetime import UTC, datetime
from functools import cache

from gevent.lock import Semaphore
from pyinfra.api import Host, State
from pyinfra.api.state import BaseStateCallback
from pyinfra.context import ctx_state

from gpufleet.agent.core.common import HostError
from gpufleet.agent.protocol.releases import Release
from gpufleet.operations.guard import exit_on_interrupt, fleet_of, usage_errors_exit
from gpufleet.plan.build import make_plan
from gpufleet.plan.changes import Changes
from gpufleet.rollout.install import Installer
from gpufleet.rollout.snapshots import PATIENT_SECONDS, collect_settled
from gpufleet.services.language import LanguageService
from gpufleet.transport import leases
from gpufleet.transport.remote import Remote
from gpufleet.transport.replicas import collect_replicas
from gpufleet.transport.sizing import learn_sizes
from gpufleet.transport.snapshots import PROBE_SECONDS, snapshot_of

_first_host = Semaphore()


class _ReleaseLocks(BaseStateCallback):
    @staticmethod
    def host_disconnect(state: State, host: Host) -> None:
        leases.release(host.name)


class Rollout:
    def __init__(self, state: State) -> None:
        exit_on_interrupt()
        self.state = state
        self.began = datetime.now(UTC).isoformat(timespec="microseconds")
        self.fleet = fleet_of(state)
        self.remotes = {host.name: Remote(host) for host in state.inventory}
        self.targets = {host.name for host in state.active_hosts if self.fleet.hosts[host.name].deployed}
        lost = {host.name for host in state.failed_hosts}
        names = [name for name in self.fleet.with_addressed(self.targets) if name not in lost]
        snapshots, self.failures = collect_settled(self.fleet, self.remotes, names, self.targets)
        chosen = {name: snapshots[name] for name in self.targets if name in snapshots}
        self.replicas = collect_replicas(self.fleet, self.remotes, chosen, {*names, *lost}, PROBE_SECONDS)
        learn_sizes(self.fleet, chosen, self.replicas | snapshots)
        self.plan = make_plan(self.fleet, snapshots, self.replicas)
        self.installer = Installer(self.fleet, self.plan, self.remotes, len(self.targets) > 1)
        self._changes: dict[str, Changes] = {}
        state.add_callback_handler(_ReleaseLocks())

    def changes(self, name: str) -> Changes:
        if name not in self._changes:
            found = Changes.of(self.plan[name], self.fleet.workspace)
            assert found
            self._changes[name] = found
        return self._changes[name]

    def release_for(self, name: str) -> Release | None:
        """If a model's size could not be learnt before its download, the host is planned again now that it can."""
        plan, changes = self.plan[name], self.changes(name)
        judged = [one for one in plan.services if one.gpus or isinstance(one.spec, LanguageService)]
        if not any(one.sizes[ref].error for one in judged for ref in changes.models if ref in one.sizes):
            return plan.release
        found = snapshot_of(self.fleet, self.remotes[name], PATIENT_SECONDS)
        snapshots = {host: one.snapshot for host, one in self.plan.items() if one.snapshot}
        snapshots[name] = changes.snapshot.model_copy(deep=True)
        for key, state in snapshots[name].models.items():
            state.size = found.models[key].size if key in found.models else None
        sized = make_plan(self.fleet, snapshots, self.replicas)[name]
        for problem in sized.problems:
            raise HostError(problem.message, f"{problem.fix} No service was touched.")
        return sized.release


_rollout = cache(Rollout)


def current_rollout() -> Rollout:
    """pyinfra runs a deploy once for each host, all at once. The first to get here does the work."""
    with _first_host, usage_errors_exit():
        return _rollout(ctx_state.get())
