"""What each command that reads the inventory starts from."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from gpufleet.agent.core.common import HostError
from gpufleet.errors import UsageError
from gpufleet.fleet.fleet import build_fleet
from gpufleet.fleet.host import LOCAL
from gpufleet.inventory import host_data, load_state, own_groups, select, sources_of
from gpufleet.plan.build import make_plan
from gpufleet.plan.model import Plan
from gpufleet.plan.replicas import spread_replicas
from gpufleet.text import printable
from gpufleet.transport import compat
from gpufleet.transport.remote import Remote
from gpufleet.transport.replicas import collect_replicas
from gpufleet.transport.sizing import learn_sizes, to_size
from gpufleet.transport.snapshots import PROBE_SECONDS, collect_snapshots
from gpufleet.validation.registry import load_checks


class Context:
    def __init__(self, inventory: str, limit: str | None = None, local_only: bool = False) -> None:
        self.inventory = inventory
        self.workspace = Path.cwd()
        # What an inventory or a check prints must not end up in a JSON document.
        with redirect_stdout(sys.stderr):
            state = load_state(inventory, self.workspace)
            self.checks = load_checks(self.workspace)
        self.fleet = build_fleet(
            host_data(state.inventory),
            self.workspace,
            self.checks,
            own_groups(state.inventory, inventory),
            sources_of(inventory, self.workspace),
        )
        if local_only and LOCAL not in self.fleet.hosts:
            raise UsageError(
                f'this command acts on {LOCAL} alone, which {inventory} lacks\n  fix: Add ("{LOCAL}", {{...}}).'
            )
        self.limit = LOCAL if local_only else limit
        self.hosts = select(state.inventory, self.limit)
        self.collective_groups = dict.fromkeys(self.hosts, "") if self.limit else self.fleet.collective_groups()
        self.state = state
        self.remotes = {host.name: Remote(host) for host in state.inventory}
        compat.echo_through(lambda line: print(printable(line), file=sys.stderr, flush=True))
        compat.hide_interrupt_tracebacks()

    def deployed(self) -> list[str]:
        """Those of the chosen hosts that gpufleet may change. There must be one."""
        names = [name for name in self.hosts if self.fleet.hosts[name].deployed]
        if not names:
            raise UsageError("gpufleet leaves these hosts alone: they are unmanaged or in maintenance")
        return names

    def plan(
        self, timeout: float = PROBE_SECONDS, with_peers: bool = True, with_sizes: bool = False
    ) -> tuple[Plan, dict[str, HostError]]:
        """The plan, and why each of the chosen hosts that has no snapshot has none."""
        names = self.fleet.with_addressed(self.hosts) if with_peers else self.fleet.with_candidates(self.hosts)
        snapshots, failures = collect_snapshots(self.fleet, self.remotes, names, timeout)
        replicas = {}
        if with_sizes:  # of the models that hosts are yet to get, and so of their commits too
            chosen = to_size(self.fleet, snapshots, self.hosts)
            replicas = collect_replicas(self.fleet, self.remotes, chosen, names, timeout)
            learn_sizes(self.fleet, chosen, replicas | snapshots, for_cpus=True)
        spreads = spread_replicas(self.fleet, snapshots, as_running=not with_sizes)
        plan = make_plan(self.fleet, snapshots, replicas, spreads)
        return plan, {name: failures[name] for name in self.hosts if name in failures}


def report(failures: dict[str, HostError]) -> int:
    """Show the failures, and return the exit status."""
    for name, failure in failures.items():
        print(f"{name}: {printable(str(failure))}", file=sys.stderr)
    return int(bool(failures))
