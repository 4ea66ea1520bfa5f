"""pyinfra's and paramiko's internals are used in one module, so that a new pyinfra means reading one file."""

import ast
import os

import pytest
from pyinfra.api import Config, Inventory, State

from gpufleet.agent.core import processes
from gpufleet.errors import UsageError
from gpufleet.transport.remote import Remote
from tests.support import ROOT

COMPAT = ROOT / "src/gpufleet/transport/compat.py"
SOURCES = [
    *(path for folder in ("src", "checks", "deploys", "inventory") for path in (ROOT / folder).rglob("*.py")),
    *ROOT.glob("*.py"),
]
THEIRS = ("pyinfra", "pyinfra_cli", "paramiko", "click")
DOCUMENTED = {"pyinfra", "pyinfra.api", "pyinfra.api.exceptions", "pyinfra.connectors.base"}
# `from pyinfra.api import util` would reach a module that is not documented.
MODULES = {"api", "context", "connectors", "arguments", "command", "connect", "output", "util"}
# Of a Host, a State, an operation, a connector and gevent's hub.
ATTRIBUTES = {
    *("connector", "connector_data", "connected", "print_prefix", "current_deploy_kwargs"),
    *("active_hosts", "activated_hosts", "failed_hosts", "fail_hosts", "limit_hosts", "is_host_in_limit"),
    *("is_executing", "op_meta", "operation_meta", "get_transport", "NOT_ERROR"),
}
OF_STATE = {"init", "ops"}


def internals_in(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (one.name for one in node.names if one.name.split(".")[0] in THEIRS and one.name != "pyinfra")
        elif isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] in THEIRS:
            names = [one.name for one in node.names if node.module not in DOCUMENTED or one.name in MODULES]
            yield from (f"{node.module}.{name}" for name in names)
        elif isinstance(node, ast.Attribute):
            owner = getattr(node.value, "id", None) or getattr(node.value, "attr", None)
            if owner != "compat" and node.attr in ATTRIBUTES | {"state": OF_STATE, "pyinfra": MODULES}.get(
                owner, set()
            ):
                yield node.attr
        elif isinstance(node, ast.Constant) and node.value == "pyinfra_cli":
            yield node.value


def test_only_compat_uses_internals():
    found = {path: sorted(set(internals_in(path.read_text()))) for path in SOURCES}
    assert found.pop(COMPAT)
    assert {str(path.relative_to(ROOT)): names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "line",
    [
        "import paramiko",
        "from pyinfra.context import ctx_host",
        "from pyinfra.api import util",
        "pyinfra.api.util.stack = None",
        "import_module('pyinfra_cli')",
        "host.state.failed_hosts.add(host)",
        "self.state.ops[host]",
    ],
)
def test_each_way_to_an_internal_is_seen(line):
    assert list(internals_in(line))


def host_with(**data):
    inventory = Inventory(([("@local", data)], {}))
    State(inventory, Config())
    return inventory.get_host("@local")


def test_a_steps_own_arguments_win_over_the_hosts(tmp_path, monkeypatch):
    sudo = tmp_path / "sudo"
    sudo.write_text(f'#!/bin/sh\necho "$1 $2 $3 $4" >>{tmp_path}/calls\nshift 4\nexec "$@"\n')
    sudo.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    host = host_with(_sudo_user="ada")
    for arguments in ({}, {"_sudo": True, "name": "a step"}, {"_sudo": True, "_sudo_user": "bob"}):
        assert os.getpid() in Remote(host, **arguments).call(processes.pids, 30)()
    assert (tmp_path / "calls").read_text() == "-H -n -u ada\n-H -n -u bob\n"


def test_a_bad_global_argument_is_a_usage_error():
    with pytest.raises(UsageError, match=r"@local: .*_sudo"):
        Remote(host_with(), _sudo="yes")
