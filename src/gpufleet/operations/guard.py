"""Making the pyinfra command refuse a bad inventory before it connects."""

import ast
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from pyinfra.api import Host, State

import gpufleet.operations
from gpufleet.errors import UsageError
from gpufleet.fleet.fleet import Fleet, build_fleet
from gpufleet.fleet.ranges import host_ranges
from gpufleet.inventory import host_data, require_file, sources_of
from gpufleet.transport import compat
from gpufleet.transport.connecting import prepare
from gpufleet.transport.remote import Remote, on_each
from gpufleet.validation.registry import load_checks

MAINTENANCE_SECONDS = 10


@contextmanager
def usage_errors_exit() -> Iterator[None]:
    """pyinfra would show a traceback, and exit 1."""
    try:
        yield
    except UsageError as error:
        print(f"gpufleet: {error}", file=sys.stderr)
        raise SystemExit(2) from None


def _steps_in(deploy: str) -> set[str]:
    """The steps of gpufleet that a deploy's file names. pyinfra reports one that it cannot read."""
    with suppress(OSError, SyntaxError, ValueError):
        nodes = list(ast.walk(ast.parse(Path(deploy).read_bytes())))
        words = {getattr(node, key, None) for node in nodes for key in ("attr", "id", "name", "module")}
        if any(str(word).partition(".")[0] == "gpufleet" for word in words):
            return set(gpufleet.operations.__all__) & words - {"check_inventory_first"}
    return set()


@cache
def fleet_of(state: State) -> Fleet:
    workspace = Path(state.cwd or ".").resolve()
    sources = sources_of(compat.typed_inventory(), workspace)
    return build_fleet(host_data(state.inventory), workspace, load_checks(workspace), sources=sources)


def exit_on_interrupt() -> None:
    """pyinfra exits 0 on Ctrl-C, as if the deploy had succeeded."""

    def interrupted(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        os.write(2, b"gpufleet: interrupted. A switch that has begun ends on its host; run the deploy again.\n")
        raise SystemExit(130)

    signal.signal(signal.SIGINT, interrupted)


def _answering(hosts: list[Host]) -> list[Host]:
    """A host in maintenance may be switched off, which pyinfra would count as a failure."""
    remotes = {host.name: Remote(host) for host in hosts}
    for name, failure in on_each(remotes, lambda name: remotes[name].connect(MAINTENANCE_SECONDS))[1].items():
        print(f"gpufleet: {name} is in maintenance, and is not drained: {failure.message}", file=sys.stderr)
    return [host for host in hosts if compat.is_connected(host)]


def _leave_out_undeployed(state: State, fleet: Fleet, drains: bool) -> None:
    """Keep the deploy from unmanaged hosts, and from those in maintenance unless it drains them."""
    chosen = compat.hosts_in_limit(state)
    leaving = [host for host in chosen if fleet.hosts[host.name].leaving and drains]
    if alone := [host.name for host in chosen if not fleet.hosts[host.name].deployed and host not in leaving]:
        note = "left alone by a deploy with gpufleet's steps, as unmanaged or in maintenance"
        print(f"gpufleet: {host_ranges(alone)}: {note}", file=sys.stderr)
    for host in leaving:  # it is there to be drained, and not for the file's own operations
        host.data._if = [lambda: False]
    compat.limit_to(state, [host for host in chosen if fleet.hosts[host.name].deployed] + _answering(leaving))


def check_inventory_first() -> None:
    """Refuse a bad inventory. Call it in config.py, the only file that pyinfra runs before it connects."""
    if not compat.under_pyinfra_command():  # gpufleet's own commands check for themselves
        return
    command, state = compat.running_command(), compat.current_state()
    if command.inventory.endswith(".py"):
        with usage_errors_exit():
            require_file(command.inventory)
    is_deploy = all(operation.endswith(".py") for operation in command.operations)
    if is_deploy:
        exit_on_interrupt()
    steps = {step for deploy in command.operations if is_deploy for step in _steps_in(deploy)}

    def check() -> None:
        for host in state.inventory:
            prepare(host)
        if not is_deploy:  # debug-inventory, exec and the like must work on a bad inventory too
            return
        with usage_errors_exit():
            fleet = fleet_of(state)
            if command.prompts and os.path.samestat(os.fstat(0), os.stat(os.devnull)):
                raise UsageError("pyinfra would ask before it deploys, and has no input to read\n  fix: Add -y.")
            if steps:
                _leave_out_undeployed(state, fleet, drains="switch_release" in steps)

    compat.before_connecting(state, check)
