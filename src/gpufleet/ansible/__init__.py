"""Ansible's inventories. Plain INI and YAML ones are read without Ansible."""

import os
import sys
from pathlib import Path
from typing import Any

from gpufleet.errors import UsageError

__all__ = ["load"]

# The inventories that this process has read, whichever Python file named them.
loaded: list[Path] = []


def load(
    path: str | os.PathLike[str], workspace: str | os.PathLike[str] = "."
) -> dict[str, list[tuple[str, dict[str, Any]]]]:
    """The groups of an inventory file or folder, for `globals().update(load(path))` in a pyinfra inventory.

    A relative path starts at the workspace. A mistake raises UsageError, or exits 2 under the pyinfra command.
    """
    # Imported late, so that Python inventories do not pay for them.
    from gpufleet.ansible.convert import pyinfra_groups
    from gpufleet.transport.compat import under_pyinfra_command
    from gpufleet.transport.ssh_options import OPTIONS

    root = Path(workspace).absolute()
    loaded.append(root / os.path.expanduser(path))
    try:
        groups = pyinfra_groups(root / os.path.expanduser(path), root)
    except UsageError as error:
        if not under_pyinfra_command():
            raise
        # pyinfra would show a traceback, and exit 1.
        print(f"gpufleet: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    if under_pyinfra_command() and any(OPTIONS in data for members in groups.values() for _, data in members):
        _use_openssh()
    return groups


def _use_openssh() -> None:
    """Where there is no config.py, pyinfra would log in with paramiko, and so past a jump host."""
    from gpufleet.transport import compat
    from gpufleet.transport.connecting import prepare

    def prepare_all() -> None:
        for host in state.inventory:
            prepare(host)

    if state := compat.current_state():
        compat.before_connecting(state, prepare_all)
