"""The switches of one pyinfra run. pyinfra runs an operation host by host, so the first host to come does them all."""

from collections.abc import Callable
from functools import cached_property

from gevent.lock import Semaphore

from gpufleet.agent.actions import release
from gpufleet.operations.deploy_context import Rollout
from gpufleet.plan.batches import waited_for
from gpufleet.rollout.loop import Rolling, diagnosed
from gpufleet.rollout.readiness import health_or_failure, preflight, wait_seconds

STOP_SECONDS = 900


class Switching:
    def __init__(self, rollout: Rollout) -> None:
        self.rollout = rollout
        self.due: list[str] = []
        self._has_arrived: dict[str, Callable[[], bool]] = {}
        self._turn = Semaphore()
        self._unawaited: list[str] = []

    def expect(self, name: str, due: bool) -> None:
        """Call it where the switch stands in the deploy."""
        state = self.rollout.state
        earlier = [op.operation_meta for op in state.ops[state.inventory.get_host(name)].values()]
        self._has_arrived[name] = lambda: all(meta.is_complete() for meta in earlier)
        if due:
            self.due.append(name)

    @cached_property
    def rolling(self) -> Rolling:
        return Rolling(self.rollout.plan, self.rollout.remotes, self.due, self._switch)

    @property
    def has_failed(self) -> bool:
        return any(self.rolling.outcomes.values())

    def _coming(self) -> set[str]:
        """Under --serial and --no-wait, the hosts that have yet to get this far."""
        failed = {host.name for host in self.rollout.state.failed_hosts}
        self._has_arrived = {name: has_arrived for name, has_arrived in self._has_arrived.items() if not has_arrived()}
        return set(self._has_arrived) - failed

    def advance(self) -> None:
        """Switch the hosts that are prepared, but for those whose controller is still to come."""
        with self._turn:
            plan, coming = self.rollout.plan, self._coming()
            out = {*coming, *self.rolling.outcomes, *(host.name for host in self.rollout.state.failed_hosts)}
            due = set(self.due) - out
            ready = [name for name in plan if name in due and not waited_for(plan, name) & coming]
            # A canary that restarts nothing would prove nothing.
            self.rolling.run(sorted(ready, key=lambda name: not self.rollout.changes(name).starts))

    def ready_to_wait(self, name: str) -> list[str]:
        """The hosts that no switch has tried. One whose controller is still to come is put off until that."""
        self.advance()
        self._unawaited += [name] if name not in self.due else []
        coming = self._coming()
        ready = [host for host in self._unawaited if not waited_for(self.rollout.plan, host) & coming]
        self._unawaited = [host for host in self._unawaited if host not in ready]
        return ready

    def _switch(self, name: str, covered: list[str]) -> None:
        remote, changes = self.rollout.remotes[name], self.rollout.changes(name)
        layout, services = changes.snapshot.layout, changes.plan.services
        preflight(remote, [service for service in services if service.name in changes.starts])
        health = health_or_failure(services)
        draining = max((one["drain"]["timeout"] for one in health.values() if one["drain"]), default=0)
        seconds = STOP_SECONDS + 4 * (wait_seconds(health) + draining)  # two groups of services, there and back
        wanted, secrets = self.rollout.release_for(name), self.rollout.fleet.service_secrets(name)
        assert wanted
        with diagnosed(remote, layout):
            remote.run(release.switch, seconds)(layout, wanted, health, secrets, covered, self.rollout.began)
