"""Services under systemd. The journal keeps and rotates their logs."""

from __future__ import annotations

import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from .common import HostError, run
from .disk import delete, read_text
from .layout import UNITS, Layout

if TYPE_CHECKING:
    from ..protocol.releases import ManagedService

RECENT_SECONDS = 600
_PROPERTIES = "Id,ActiveState,SubState,MainPID,NRestarts,DropInPaths,Environment"
_JOURNAL = ("journalctl", "--quiet", "--all", "--output=cat")
_CURSOR = "-- cursor: "


def booted() -> bool:
    return Path("/run/systemd/system").is_dir()


def unit_name(service: str) -> str:
    return f"gpufleet-{service}.service"


def systemctl(*arguments: str) -> str:
    return run(["systemctl", *arguments], 120)


def journal(unit: str, lines: int) -> str:
    return run([*_JOURNAL, f"--lines={lines}", "-u", unit], 30)


def is_enabled(unit: str) -> bool:
    """By its link, since systemd's own answer is from its last reload."""
    return (UNITS / "multi-user.target.wants" / unit).is_symlink()


def await_boot(seconds: float) -> None:
    """sshd answers before the driver's services are up. A unit that has failed or hangs is for the checks to find."""
    with suppress(HostError):
        run(["systemctl", "is-system-running", "--wait"], seconds)


def of_other_prefixes(layout: Layout) -> dict[str, str]:
    """The services whose names are taken, each with its prefix."""
    found = {
        unit.name[len("gpufleet-") : -len(".service")]: prefix
        for unit in (UNITS.glob(unit_name("*")) if booted() else ())
        for prefix in re.findall(r"(?m)^X-GpufleetPrefix=(.*)$", read_text(unit) or "")
    }
    return {name: prefix for name, prefix in found.items() if prefix != str(layout.prefix)}


class Systemd:
    name = "systemd"

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.owner_line = f"X-GpufleetPrefix={layout.prefix}"

    def definition(self, service: str) -> Path:
        return UNITS / unit_name(service)

    def _is_ours(self, unit: Path) -> bool:
        return self.owner_line in (read_text(unit) or "").splitlines()

    def observe(self) -> dict[str, ManagedService]:
        units = [unit.name for unit in sorted(UNITS.glob(unit_name("*"))) if self._is_ours(unit)] if booted() else []
        found: dict[str, ManagedService] = {}
        for block in systemctl("show", f"--property={_PROPERTIES}", *units).strip().split("\n\n") if units else []:
            unit = {name: value for name, _, value in (line.partition("=") for line in block.splitlines())}
            pid = int(unit["MainPID"]) if unit["ActiveState"] == "active" else 0
            restarting = unit["ActiveState"] == "activating"
            exits = int(unit.get("NRestarts", 0)) + restarting
            found[unit["Id"][len("gpufleet-") : -len(".service")]] = {
                "state": "running" if pid else "restarting" if restarting else "stopped",
                "pid": pid or None,
                "exits": self._recent_exits(unit["Id"])[-exits:] if exits else [],
                "enabled": is_enabled(unit["Id"]),
                "overrides": [path for path in unit["DropInPaths"].split() if f"/{unit['Id']}.d/" in path],
                "configured_env": dict(word.partition("=")[::2] for word in shlex.split(unit["Environment"])),
            }
        return found

    @staticmethod
    def _recent_exits(unit: str) -> list[str]:
        lines = run(["journalctl", "--quiet", "--output=cat", f"--since=-{RECENT_SECONDS}s", f"UNIT={unit}"], 30)
        exits, reason = [], "exit status 0"
        for line in lines.splitlines():
            if "Main process exited, " in line:
                reason = line.partition("Main process exited, ")[2]
            elif "Failed with result" in line or "Deactivated successfully" in line or "Succeeded" in line:
                exits.append(reason)
                reason = "exit status 0"
        return exits

    def prepare(self, service: str) -> None:
        """All that a start needs besides its definition. It stops nothing."""
        prefix = of_other_prefixes(self.layout).get(service)
        if prefix:
            fix = "Remove that one, or rename the service."
            raise HostError(f"{self.definition(service)} belongs to the installation in {prefix}", fix)

    def start(self, service: str) -> None:
        unit = self.definition(service)
        systemctl("enable", unit.name)  # which also reloads
        systemctl("restart", unit.name)
        # A unit that was stopped between two crashes keeps its restart count, and would still look crash-looping.
        systemctl("reset-failed", unit.name)

    def stop(self, service: str) -> None:
        systemctl("stop", unit_name(service))

    def disable(self, service: str) -> None:
        systemctl("disable", "--no-reload", unit_name(service))

    def remove(self, service: str) -> None:
        systemctl("disable", "--now", unit_name(service))
        if "failed" in systemctl("show", "--property=ActiveState", unit_name(service)):
            systemctl("reset-failed", unit_name(service))
        delete(self.definition(service))
        systemctl("daemon-reload")

    def log(self, service: str, lines: int) -> str:
        return journal(unit_name(service), lines)

    def log_after(self, service: str, cursor: str, lines: int) -> tuple[str, str]:
        """What was logged since that cursor or, without one, the last lines. Also return the next cursor."""
        start = f"--after-cursor={cursor}" if cursor.startswith("s=") else f"--lines={lines}"
        said = run([*_JOURNAL, "--show-cursor", start, "-u", unit_name(service)], 30)
        text, _, last = said.rstrip("\n").rpartition("\n")
        return (text, last[len(_CURSOR) :]) if last.startswith(_CURSOR) else (said, cursor)
