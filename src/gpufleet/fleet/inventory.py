"""Loading an inventory file the way the pyinfra command does.

Importing this module patches the process for gevent, so it must come before anything that uses sockets.
"""

import pyinfra_cli  # noqa: F401, I001

import logging
import sys
import traceback
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from pyinfra.api import Config, Inventory, State
from pyinfra.api.exceptions import PyinfraError
from pyinfra.context import ctx_config, ctx_inventory, ctx_state
from pyinfra_cli.exceptions import UnexpectedExternalError
from pyinfra_cli.inventory import make_inventory_from_files
from pyinfra_cli.util import exec_file

from gpufleet.errors import UsageError, suggest


def require_file(path: str) -> None:
    """pyinfra would take a missing file for a host name, and connect to it."""
    if not Path(path).is_file():
        nearby = [str(file) for folder in (Path(path).parent, Path("inventory")) for file in folder.glob("*.py")]
        fix = suggest(path, set(nearby)) if nearby else "Run it in a workspace, or make one with `gpufleet init DIR`."
        raise UsageError(f"there is no inventory file {path}\n  fix: {fix}")


class _RefuseOnWarning(logging.Handler):
    """pyinfra only warns when it drops a malformed group, and goes on without those hosts."""

    def emit(self, record: logging.LogRecord) -> None:
        raise UsageError(f"{record.getMessage()}\n  fix: Mend it, or start its name with _ if it is no group of hosts.")


def load_state(path: str, workspace: Path) -> State:
    require_file(path)
    state = State()
    state.cwd = str(workspace)
    config = Config()
    ctx_state.set(state)
    ctx_config.set(config)
    sys.path.append(str(workspace))
    logger, refuse = logging.getLogger("pyinfra"), _RefuseOnWarning(logging.WARNING)
    logger.addHandler(logging.NullHandler())
    logging.getLogger("paramiko").addHandler(logging.NullHandler())
    try:
        if (workspace / "config.py").is_file():
            exec_file(str(workspace / "config.py"))
        logger.addHandler(refuse)
        inventory = make_inventory_from_files(path, cwd=str(workspace))
        ctx_inventory.set(inventory)
        state.init(inventory, config)
    except UnexpectedExternalError as error:
        frames = [
            frame for frame in traceback.extract_tb(error.exception.__traceback__) if frame.filename == error.filename
        ]
        cause = f"{type(error.exception).__name__}: {error.exception}"
        raise UsageError(f"{error.filename}, line {frames[-1].lineno}: {cause}") from None
    except SyntaxError as error:
        raise UsageError(f"{error.filename}, line {error.lineno}: {error.msg}") from None
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot read {path}: {error}\n  fix: Save it as a readable UTF-8 file.") from None
    except (PyinfraError, LookupError, TypeError, ValueError, AttributeError) as error:
        fix = 'A group is a list of names or of ("name", {...}) pairs.'
        raise UsageError(f"{path} is no inventory: {error}\n  fix: {fix}") from None
    finally:
        logger.removeHandler(refuse)
    if not len(inventory):
        raise UsageError(f'{path} has no hosts\n  fix: Add a list such as nodes = [("gpu-01", {{}})].')
    return state


def host_data(inventory: Inventory) -> dict[str, dict[str, Any]]:
    return {host.name: host.data.dict() for host in inventory}


def select(inventory: Inventory, limit: str | None) -> list[str]:
    """The hosts that `limit` names: groups, names or patterns, separated by commas."""
    if limit is None:
        return list(inventory.hosts)
    chosen: set[str] = set()
    for pattern in map(str.strip, limit.split(",")):
        found = [host.name for host in inventory.groups.get(pattern, [])]
        found = found or [name for name in inventory.hosts if name == pattern or fnmatch(name, pattern)]
        if not found:
            fix = suggest(pattern, {*inventory.hosts, *inventory.groups})
            raise UsageError(f"--limit {pattern!r} matches no host or group\n  fix: {fix}")
        chosen.update(found)
    return [name for name in inventory.hosts if name in chosen]


def own_groups(inventory: Inventory, path: str) -> dict[str, list[str]]:
    """pyinfra adds "all", and one named after the file. That counts only where there is no other."""
    groups = {name: list(dict.fromkeys(host.name for host in hosts)) for name, hosts in inventory.groups.items()}
    own = {name: hosts for name, hosts in groups.items() if name not in ("all", Path(path).stem)}
    return own or {Path(path).stem: list(inventory.hosts)}
