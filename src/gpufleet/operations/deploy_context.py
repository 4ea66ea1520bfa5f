"""What all hosts of one pyinfra run share."""

from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from typing import Any

from gevent.lock import RLock
from pyinfra.api import BaseStateCallback, Host, State

from gpufleet.errors import UsageError
from gpufleet.operations.guard import exit_on_interrupt, fleet_of, usage_errors_exit
from gpufleet.rollout.deploy import Deploy
from gpufleet.transport import compat, leases
from gpufleet.transport.remote import Remote

# As whom the agent runs, which decides what a probe sees.
PRIVILEGES = (
    *("_sudo", "_sudo_user", "_use_sudo_login", "_preserve_sudo_env"),
    *("_su_user", "_use_su_login", "_preserve_su_env", "_su_shell"),
    *("_doas", "_doas_user", "_dzdo", "_dzdo_user"),
)
PASSWORDS = ("_sudo_password", "_su_password")


class _ReleaseLeases(BaseStateCallback):
    @staticmethod
    def host_disconnect(state: State, host: Host) -> None:
        leases.release(host.name)


class DeployContext:
    """A deploy, kept abreast of the other operations in its file. pyinfra runs that file once for each host."""

    def __init__(self, state: State, overrides: Mapping[str, Any], began: str) -> None:
        self.state, fleet = state, fleet_of(state)
        self.remotes = {host.name: Remote(host, **overrides) for host in state.inventory}
        self.deploy = Deploy(fleet, self.remotes, set(compat.active_hosts(state)), compat.failed_hosts(state), began)
        self.planned: set[compat.Outcome] = set()
        """The operations whose effect the plan foresees."""
        self.settled: set[str] = set()
        """The hosts that have a step for their records."""
        self.doubts: dict[str, set[str]] = defaultdict(set)
        """The refusals that were put off and shown, by host."""
        self._seen: dict[str, int] = {}
        self._turn = RLock()

    def other_operations(self, name: str) -> list[compat.Outcome]:
        return [one for one in compat.operations_of(self.state.inventory.get_host(name)) if one not in self.planned]

    def _other_changes(self, name: str) -> int:
        return sum(one.executed for one in self.other_operations(name))

    def catch_up(self, name: str) -> None:
        """If another operation has changed that host, examine it again, and with it all others that are due."""
        with self._turn:
            if self._other_changes(name) != self._seen.get(name, 0):
                hosts = set(self.deploy.targets) - compat.failed_hosts(self.state) | {name}
                counts = {one: self._other_changes(one) for one in sorted(hosts)}
                with usage_errors_exit():
                    self.deploy.examine_again([one for one in counts if counts[one] != self._seen.get(one, 0)])
                self._seen |= counts


class _Run:
    def __init__(self, state: State) -> None:
        exit_on_interrupt()
        state.add_callback_handler(_ReleaseLeases())
        self.began = datetime.now(UTC).isoformat(timespec="microseconds")
        self.contexts: dict[str, DeployContext] = {}
        self.first_host = RLock()


_run = cache(_Run)


def context_for(host: Host, given: Mapping[str, Any]) -> DeployContext:
    """The first host to come examines all. Steps with their own `_sudo` see the hosts otherwise, and get their own."""
    run, overrides = _run(host.state), {key: given[key] for key in (*PRIVILEGES, *PASSWORDS) if key in given}
    with run.first_host, usage_errors_exit():
        for key in PASSWORDS:
            if key in given and len(host.state.inventory) > 1:
                message = f"{host.name}: a step examines all hosts at once, and would send its {key} to them all"
                raise UsageError(f"{message}\n  fix: Set it in the inventory, or in config.py.")
        if repr(overrides) not in run.contexts:
            run.contexts[repr(overrides)] = DeployContext(host.state, overrides, run.began)
    return run.contexts[repr(overrides)]
