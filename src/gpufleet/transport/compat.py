"""Every use of pyinfra's and paramiko's internals. Read it again whenever pyinfra's pin moves.

Elsewhere gpufleet uses only what `pyinfra` and `pyinfra.api` export, pyinfra's exceptions, and its base class for
connectors. tests/transport/test_compat.py enforces that. pyinfra_cli is imported late: it is slow to load, and it
patches the process for gevent.
"""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import click
import gevent
import pyinfra
from pyinfra.api import Config, Host, Inventory, State, StringCommand, output
from pyinfra.api.arguments import CONNECTOR_ARGUMENT_KEYS, ConnectorArguments, all_argument_meta, pop_global_arguments
from pyinfra.api.command import PyinfraCommand
from pyinfra.api.exceptions import PyinfraError
from pyinfra.api.operation import OperationMeta
from pyinfra.connectors import util
from pyinfra.connectors.base import BaseConnector
from pyinfra.connectors.local import LocalConnector as LocalConnector
from pyinfra.connectors.ssh import SSHConnector as SSHConnector
from pyinfra.connectors.ssh import connector_data_meta
from pyinfra.connectors.sshuserclient.client import get_ssh_config
from pyinfra.connectors.util import CommandOutput as CommandOutput
from pyinfra.connectors.util import OutputLine as OutputLine
from pyinfra.context import ctx_config, ctx_host, ctx_inventory, ctx_state

T = TypeVar("T")

GLOBAL_ARGUMENTS = {key for key in all_argument_meta if key.startswith("_")}
SSH_DATA_KEYS = set(connector_data_meta)
_PROMPTED_PASSWORD = "prompted_sudo_password"


# The pyinfra command


@dataclass(frozen=True)
class CommandLine:
    inventory: str
    operations: tuple[str, ...]
    prompts: bool
    """It will ask before it deploys."""


def under_pyinfra_command() -> bool:
    """Whether the pyinfra command is reading config.py or the inventory. gpufleet's own commands read them too."""
    return click.get_current_context(silent=True) is not None


def running_command() -> CommandLine:
    """The arguments of that command."""
    given = click.get_current_context().params
    prompts = not any(given[flag] for flag in ("yes", "dry", "json_output", "debug_facts", "debug_operations"))
    return CommandLine(given["inventory"], tuple(given["operations"]), prompts)


def typed_inventory() -> str | None:
    """The inventory file that the pyinfra command was given.

    pyinfra keeps its path only in click's context, which the greenlets that run deploys do not have.
    """
    with suppress(click.ClickException, OSError):
        if "pyinfra" in sys.argv[0]:
            from pyinfra_cli.cli import cli

            path = cli.make_parser(click.Context(cli)).parse_args(sys.argv[1:])[0]["inventory"]
            return path if isinstance(path, str) and Path(path).is_file() else None
    return None


def run_pyinfra_command() -> None:
    """As `python -m pyinfra` does."""
    from pyinfra_cli.main import main

    main()


def is_pyinfras_own(record: logging.LogRecord) -> bool:
    """Whether it is part of pyinfra's account of a run, and not a message of the deploy's or an operation's."""
    folder, place = Path(record.pathname).parent, (record.module, record.funcName)
    of_api = record.module in ("operations", "util") or place == ("host", "connect")
    return folder.name == "pyinfra_cli" or (folder.parts[-2:] == ("pyinfra", "api") and of_api)


def current_state() -> State:
    state: State = ctx_state.get()
    return state


def before_connecting(state: State, hook: Callable[[], None]) -> None:
    """Call `hook` once the inventory is loaded. pyinfra has no such callback, and `init` drops those that it has."""
    init = state.init

    def init_and_call(*arguments: Any, **options: Any) -> None:
        init(*arguments, **options)
        hook()

    state.init = init_and_call  # type: ignore[method-assign]


def hosts_in_limit(state: State) -> list[Host]:
    return [host for host in state.inventory if state.is_host_in_limit(host)]


def limit_to(state: State, hosts: list[Host]) -> None:
    """Do as --limit does."""
    state.limit_hosts = hosts


# Loading a workspace, as the pyinfra command does


class FileRaised(Exception):
    """A Python file of the user's has raised `error`."""

    def __init__(self, filename: str, error: BaseException) -> None:
        super().__init__(filename, error)
        self.filename, self.error = filename, error


class _CallOnWarning(logging.Handler):
    def __init__(self, function: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self.function = function

    def emit(self, record: logging.LogRecord) -> None:
        self.function(record.getMessage())


@contextmanager
def _running_users_file() -> Iterator[None]:
    from pyinfra_cli.exceptions import UnexpectedExternalError

    try:
        yield
    except UnexpectedExternalError as error:
        raise FileRaised(error.filename, error.exception) from None


def new_state(workspace: Path) -> tuple[State, Config]:
    """Make the state and the config that the workspace's files see, and run its config.py."""
    from pyinfra_cli.util import exec_file

    state, config = State(), Config()
    state.cwd = str(workspace)
    ctx_state.set(state)
    ctx_config.set(config)
    for name in ("pyinfra", "paramiko"):  # or Python would print their warnings
        logging.getLogger(name).addHandler(logging.NullHandler())
    if (workspace / "config.py").is_file():
        with _running_users_file():
            exec_file(str(workspace / "config.py"))
    return state, config


def load_inventory(state: State, config: Config, file: Path, on_warning: Callable[[str], None]) -> None:
    """Give the state its hosts. pyinfra only warns when it drops a malformed group, and goes on without it."""
    from pyinfra_cli.inventory import make_inventory_from_files

    handler = _CallOnWarning(on_warning)
    pyinfra.logger.addHandler(handler)
    try:
        with _running_users_file():
            inventory: Inventory = make_inventory_from_files(str(file), cwd=state.cwd)
        ctx_inventory.set(inventory)
        state.init(inventory, config)
    finally:
        pyinfra.logger.removeHandler(handler)


# Output


def labelled(host: Host, text: str) -> str:
    """Put the host's name before it, as pyinfra does."""
    return f"{host.print_prefix}{text}"


def echo(host: Host, text: str, colour: str | None = None) -> None:
    """Show a line beside the host's name, as pyinfra shows a command's output."""
    output.echo(labelled(host, output.format_text(text, colour) if colour else text), err=True)


def echo_through(show: Callable[[str], None]) -> None:
    """Outside the pyinfra command, `echo` shows nothing until this is called."""
    output.set_echo(lambda message="", **_: show(message))


def hide_interrupt_tracebacks() -> None:
    """gevent prints one for the greenlet that a Ctrl-C happens to hit."""
    hub = gevent.get_hub()
    hub.NOT_ERROR = (*hub.NOT_ERROR, KeyboardInterrupt)


# Global arguments and command lines


def connector_arguments(host: Host, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those global arguments that commands get. The given win over a @deploy's, the host's and the config's."""
    arguments = effective_arguments(host, given)
    return {key: arguments[key] for key in CONNECTOR_ARGUMENT_KEYS if key in arguments}


def wrap_command(command: str, arguments: Mapping[str, Any]) -> str:
    """Put it inside the shell, sudo, su and the like that those global arguments ask for."""
    return str(util.make_unix_command(StringCommand(command), **arguments).get_raw_value())


def wrap_command_with_askpass(host: Host, command: StringCommand, arguments: Mapping[str, Any]) -> str:
    """The same, with any password in pyinfra's askpass script."""
    return str(util.make_unix_command_for_host(host.state, host, command, **arguments).get_raw_value())


def prompted_sudo_password(host: Host) -> str | None:
    return host.connector_data.get(_PROMPTED_PASSWORD)


def remember_sudo_password(host: Host, password: str) -> None:
    host.connector_data[_PROMPTED_PASSWORD] = password


# Connections


def kept_with(host: Host, key: str, first: T) -> T:
    """The one value of that key for the host, which is `first` if it has none yet."""
    kept: T = host.connector_data.setdefault(key, first)
    return kept


def connector_of(host: Host) -> BaseConnector:
    return host.connector


def replace_connector(host: Host, kind: type[BaseConnector]) -> None:
    if isinstance(host.connector, SSHConnector) and host.connector.client:
        _undo_paramikos_login(host.connector)
    host.connector = kind(host.state, host)


def is_connected(host: Host) -> bool:
    return bool(host.connected)


def forget_connection(host: Host) -> None:
    """Make `host.connect` connect anew. `host.disconnect` would run a command on a host that may be gone."""
    util.clear_askpass_cache(host)
    host.connected = False


def _undo_paramikos_login(connector: Any) -> None:
    """Close the connection that pyinfra makes where there is no config.py, and take back its line in known_hosts.

    It overlooks much of that file and of ssh_config, so ssh must judge the key without that line.
    """
    client = connector.client
    transport = client.get_transport()
    if transport and transport.is_active() and connector.data["ssh_strict_host_key_checking"] == "accept-new":
        name, config = connector.data["ssh_hostname"] or connector.host.name, connector.data["ssh_config_file"]
        name = get_ssh_config(config).lookup(name)["hostname"] if get_ssh_config(config) else name
        key, port = transport.get_remote_server_key(), client._ssh_config["port"]
        name = name if port == 22 else f"[{name}]:{port}"
        if not client.get_host_keys().lookup(name):
            with suppress(OSError), Path(client._host_keys_filename).open("r+b") as file:
                before, line, after = file.read().rpartition(f"{name} {key.get_name()} {key.get_base64()}\n".encode())
                if line:
                    file.seek(len(before))
                    file.write(after)
                    file.truncate()
    client.close()


# Operations


# What an operation returns.
Outcome = OperationMeta


class GlobalArguments(ConnectorArguments, total=False):
    """What every operation takes."""

    name: str
    _if: Callable[[], bool] | list[Callable[[], bool]] | None
    _ignore_errors: bool
    _parallel: int
    _serial: bool
    _retries: int
    _retry_delay: float


def given_arguments(host: Host, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The global arguments that an operation, or the @deploy around it, sets over the host's own."""
    return dict(host.current_deploy_kwargs or {}) | dict(arguments)


def effective_arguments(host: Host, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """All that an operation with those would have, also from the host's data and the config."""
    return dict(pop_global_arguments(host.state, host, dict(arguments))[0])


class Call(PyinfraCommand):
    """A command that calls a function, which tells whether it succeeded.

    pyinfra's FunctionCommand would end it at a `_timeout` that is meant for one shell command.
    """

    def __init__(self, function: Callable[[], bool]) -> None:
        super().__init__()
        self.function = function

    def execute(self, state: State, host: Host, connector_arguments: Any) -> bool:
        return self.function()


def place_of(outcome: Outcome) -> str:
    """Names an operation's place in the deploy, which is the same for all hosts."""
    return outcome._hash


def operations_of(host: Host) -> list[Outcome]:
    """Those that the deploy has given the host so far, in order."""
    return [operation.operation_meta for operation in host.state.ops[host].values()]


def ends_host(host: Host, place: str) -> bool:
    """Whether the failure of that operation keeps the host from the rest of the deploy."""
    operation = host.state.ops[host][place]
    return not operation.global_arguments["_ignore_errors"] and not operation.parent_op_hash


def is_executing(state: State) -> bool:
    """False while pyinfra loads a deploy, and only looks for changes."""
    return state.is_executing


def active_hosts(state: State) -> set[str]:
    return {host.name for host in state.active_hosts}


def failed_hosts(state: State) -> set[str]:
    return {host.name for host in state.failed_hosts}


def set_failed(host: Host, failed: bool) -> None:
    """Under --no-wait pyinfra would forget a failed operation, and exit 0."""
    (host.state.failed_hosts.add if failed else host.state.failed_hosts.discard)(host)


def drop_host(host: Host) -> str | None:
    """Fail a host while the deploy loads. Return why pyinfra would stop altogether, if it would."""
    try:
        host.state.fail_hosts({host})
    except PyinfraError as error:
        return str(error)
    return None


def has_failed(host: Host) -> bool:
    return host in host.state.failed_hosts


def current_host() -> Host:
    """The host itself, where pyinfra.host is a proxy that follows the greenlet."""
    host: Host = ctx_host.get()
    return host


def holds_for(host: Host, condition: Callable[[], bool]) -> bool:
    """Ask another host's `_if`, which may read pyinfra.host."""
    with ctx_host.use(host):
        return condition()
