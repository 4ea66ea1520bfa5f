"""Temporary."""

from collections.abc import Callable, Mapping
from typing import Any

from pyinfra.api import Host, State
from pyinfra.api.arguments import CONNECTOR_ARGUMENT_KEYS, ConnectorArguments, pop_global_arguments
from pyinfra.api.exceptions import PyinfraError
from pyinfra.api.operation import OperationMeta
from pyinfra.context import ctx_host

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


def connector_overrides(host: Host, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments such as _sudo that an operation, or the @deploy around it, sets over the host's own."""
    given = {**(host.current_deploy_kwargs or {}), **arguments}
    return {key: given[key] for key in CONNECTOR_ARGUMENT_KEYS if key in given}


def conditions_of(host: Host, arguments: Mapping[str, Any]) -> list[Callable[[], bool]]:
    """The `_if` that an operation with those arguments would have."""
    found = pop_global_arguments(host.state, host, dict(arguments))[0].get("_if")
    return found if isinstance(found, list) else [found] if found else []


def operations_of(host: Host) -> list[Outcome]:
    """Those that the deploy has given the host so far, in order."""
    return [operation.operation_meta for operation in host.state.ops[host].values()]


def ignores_errors(host: Host) -> bool:
    """Whether the operation that is running has `_ignore_errors`."""
    return bool(host.current_op_global_arguments and host.current_op_global_arguments["_ignore_errors"])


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
