"""The inventory entry for a host that has none yet."""

import re
import sys
from collections import Counter
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pyinfra.api import Inventory, State

from gpufleet.agent.core.common import HostError
from gpufleet.cli.context import Context
from gpufleet.errors import UsageError
from gpufleet.fleet.fleet import build_fleet
from gpufleet.fleet.host import LOCAL
from gpufleet.plan.build import make_plan
from gpufleet.plan.model import HostPlan
from gpufleet.text import printable
from gpufleet.transport.remote import Remote
from gpufleet.transport.snapshots import snapshot_of
from gpufleet.transport.ssh_options import fit_to_show

SHARED_KEYS = (
    *("ssh_user", "ssh_port", "ssh_key", "ssh_config_file", "ssh_known_hosts_file", "ssh_strict_host_key_checking"),
    *("ssh_openssh_options", "_sudo"),
)


def _how_to_reach(context: Context, given: str) -> tuple[str, dict[str, Any]]:
    """As typed, and for the rest as all other hosts of the inventory are reached."""
    if given == LOCAL:
        return given, {}
    parts = re.fullmatch(r"(?:([\w.-]+)@)?(?:(\w[\w.-]*|\[[0-9a-fA-F:]+\])(?::([0-9]{1,5}))?|([0-9a-fA-F:]+))", given)
    if parts is None:
        raise UsageError(f"{given!r} is no host\n  fix: Give one name of the inventory, or [USER@]ADDRESS[:PORT].")
    others = [host.data for host in context.fleet.hosts.values() if not host.local]
    data = {
        key: others[0][key]
        for key in SHARED_KEYS
        if others and key in others[0] and all(one.get(key) == others[0][key] for one in others)
    }
    data |= ({"ssh_user": parts[1]} if parts[1] else {}) | ({"ssh_port": int(parts[3])} if parts[3] else {})
    return (parts[2] or parts[4]).strip("[]"), data


def _entry(plan: HostPlan, data: dict[str, Any]) -> list[str]:
    snapshot = plan.snapshot
    assert snapshot
    gpus = Counter(f"{gpu.name} ({gpu.total_mib} MiB)" for gpu in snapshot.driver.working_gpus)
    on_bus = len(snapshot.nvidia.gpus_on_bus)
    found = [f"{count} x {gpu}" for gpu, count in gpus.items()]
    found += (
        [f"driver {snapshot.driver.version}"] if gpus else [f"{on_bus} NVIDIA GPUs on the bus; {snapshot.driver.error}"]
    )
    data, left_out = fit_to_show(data)
    entry = data | ({"address": plan.address} if plan.address else {})
    if not gpus and not on_bus:
        entry["device"] = "cpu"
    elif gpus and plan.stack and not plan.problems:
        entry["stack"] = plan.stack.lock.name
    notes = [", ".join(found), *(problem.message for problem in plan.problems if gpus), *left_out]
    if not snapshot.root:
        notes.append(f'{snapshot.login} is not root: a driver, systemd units and a firewall need "_sudo": True')
    return [*(f"# {' '.join(printable(note).split())}" for note in notes), f"({plan.host.name!r}, {entry!r}),"]


def print_entry(context: Context, given: str, timeout: int) -> int:
    if given in context.state.inventory.groups:
        raise UsageError(f"{given} is a group\n  fix: Onboard its hosts one at a time.")
    name, data = _how_to_reach(context, given)
    for known, host in context.fleet.hosts.items():
        if name in (known, host.settings.address, host.data.get("ssh_hostname")) and "ssh_port" not in data:
            raise UsageError(f"{name} is in the inventory as {known}\n  fix: invoke onboard {known}")
    inventory = Inventory(([(name, dict(data))], {}))
    State(inventory, context.state.config).cwd = str(context.workspace)
    fleet = build_fleet({name: data}, context.workspace, context.checks)
    try:
        snapshot = snapshot_of(fleet, Remote(inventory.get_host(name)), timeout)
    except HostError as failure:
        hint = "".join(f"Did you mean {one!r}? " for one in get_close_matches(name, context.fleet.hosts, n=1))
        raise UsageError(
            f"{name} is not in the inventory, and does not answer: {failure.message}\n  fix: {hint}{failure.fix}"
        ) from None
    form = "" if Path(context.inventory).suffix == ".py" else " as a host with these variables"
    print(
        f"{name} is not in {context.inventory}. Add this{form}, give it its services, and onboard it again:",
        file=sys.stderr,
    )
    print("\n".join(_entry(make_plan(fleet, {name: snapshot})[name], data)))
    return 1
