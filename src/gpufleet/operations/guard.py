"""Making the pyinfra command refuse a bad inventory before it connects."""

import ast
import inspect
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import click
import pyinfra.api.util
from pyinfra.api import Host, State
from pyinfra.context import ctx_state
from pyinfra_cli.cli import cli

import gpufleet.operations
from gpufleet.errors import UsageError
from gpufleet.fleet.fleet import Fleet, build_fleet
from gpufleet.fleet.ranges import host_ranges
from gpufleet.inventory import host_data, require_file, sources_of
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


def _typed_inventory() -> str | None:
    """pyinfra keeps its path only in click's context, which the greenlets that run deploys do not have."""
    with suppress(click.ClickException, OSError):
        if "pyinfra" in sys.argv[0]:
            path = cli.make_parser(click.Context(cli)).parse_args(sys.argv[1:])[0]["inventory"]
            return path if isinstance(path, str) and Path(path).is_file() else None
    return None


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
    sources = sources_of(_typed_inventory(), workspace)
    return build_fleet(host_data(state.inventory), workspace, load_checks(workspace), sources=sources)


def exit_on_interrupt() -> None:
    """pyinfra exits 0 on Ctrl-C, as if the deploy had succeeded."""

    def interrupted(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        os.write(2, b"gpufleet: interrupted. A switch that has begun ends on its host; run the deploy again.\n")
        raise SystemExit(130)

    signal.signal(signal.SIGINT, interrupted)


def spare_source_lookups() -> None:
    """pyinfra reads the source around every frame, for each operation of each host, and uses only the line numbers."""
    vars(pyinfra.api.util).update(
        stack=partial(inspect.stack, 0), getframeinfo=partial(inspect.getframeinfo, context=0)
    )


def _answering(hosts: list[Host]) -> list[Host]:
    """A host in maintenance may be switched off, which pyinfra would count as a failure."""
    remotes = {host.name: Remote(host) for host in hosts}
    for name, failure in on_each(remotes, lambda name: remotes[name].connect(MAINTENANCE_SECONDS))[1].items():
        print(f"gpufleet: {name} is in maintenance, and is not drained: {failure.message}", file=sys.stderr)
    return [host for host in hosts if host.connected]


def check_inventory_first() -> None:
    """For config.py, the only file of a workspace that pyinfra runs before it connects."""
    command = click.get_current_context(silent=True)
    if command is None:  # gpufleet's own commands read config.py too, and check for themselves
        return
    if command.params["inventory"].endswith(".py"):
        with usage_errors_exit():
            require_file(command.params["inventory"])
    is_deploy = all(operation.endswith(".py") for operation in command.params["operations"])
    if is_deploy:
        exit_on_interrupt()
    steps = {step for deploy in command.params["operations"] if is_deploy for step in _steps_in(deploy)}
    prompts = not any(command.params[flag] for flag in ("yes", "dry", "json_output", "debug_facts", "debug_operations"))
    state = ctx_state.get()
    init = state.init

    # pyinfra has no hook between loading the inventory and connecting: init() drops all callbacks.
    def init_and_check(*arguments: Any, **options: Any) -> None:
        init(*arguments, **options)
        for host in state.inventory:
            prepare(host)
        if not is_deploy:  # debug-inventory, exec and the like must work on a bad inventory too
            return
        with usage_errors_exit():
            fleet = fleet_of(state)
            if prompts and os.path.samestat(os.fstat(0), os.stat(os.devnull)):
                raise UsageError("pyinfra would ask before it deploys, and has no input to read\n  fix: Add -y.")
            if steps:
                chosen = [host for host in state.inventory if state.is_host_in_limit(host)]
                leaving = [host for host in chosen if fleet.hosts[host.name].leaving and "switch_release" in steps]
                if alone := [
                    host.name for host in chosen if not fleet.hosts[host.name].deployed and host not in leaving
                ]:
                    note = "left alone by a deploy with gpufleet's steps, as unmanaged or in maintenance"
                    print(f"gpufleet: {host_ranges(alone)}: {note}", file=sys.stderr)
                for host in leaving:  # it is there to be drained, and not for the file's own operations
                    host.data._if = [lambda: False]
                state.limit_hosts = [host for host in chosen if fleet.hosts[host.name].deployed] + _answering(leaving)

    state.init = init_and_check
