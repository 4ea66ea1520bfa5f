"""The services of a prefix, as their managers see them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable

from ..core import history, processes, records
from ..core.disk import Damaged, read_text
from ..core.layout import Layout, entry_of
from ..core.supervisor import Supervisor
from ..core.systemd import Systemd

if TYPE_CHECKING:
    from ..protocol.releases import Secrets, SeenService, Started

MANAGERS: dict[str, Callable[[Layout], Systemd | Supervisor]] = {Systemd.name: Systemd, Supervisor.name: Supervisor}


def manager(layout: Layout, name: str) -> Systemd | Supervisor:
    return MANAGERS[name](layout)


def last_start(layout: Layout, name: str) -> Started:
    try:
        return records.read_strictly(layout.started(name), records.STARTED) or {"digest": None, "time": 0}
    except Damaged:  # a switch stops a service before its files change, so one that runs has those of its release
        entry = history.services(layout).get(name)
        return {"digest": entry["digest"] if entry else None, "time": 0}


def observe(layout: Layout, secrets: Secrets | None = None) -> dict[str, SeenService]:
    """Every service that either manager holds for this prefix. `secrets` has values to compare with the stored."""
    found: dict[str, SeenService] = {}
    health = history.health_of(layout.current)
    made = {name: entry.get("made_secrets", []) for name, entry in history.services(layout).items()}
    for holder in (manager(layout, name) for name in MANAGERS):
        for name, seen in holder.observe().items():
            configured = seen.get("configured_env")
            wanted = secrets.get(name, secrets.get(entry_of(name), {})) if secrets else {}
            started = last_start(layout, name)
            drain = health[name].get("drain") if name in health else None
            found[name] = {
                "state": seen["state"],
                "pid": seen["pid"],
                "exits": seen["exits"],
                "enabled": seen["enabled"],
                "overrides": seen.get("overrides", []),
                "manager": holder.name,
                "uid": processes.uid_of(seen["pid"]) if seen["pid"] else None,
                "uptime": processes.uptime_of(seen["pid"]) if seen["pid"] else None,
                "env": (processes.environment_of(seen["pid"]) if seen["pid"] else None) or configured,
                "definition": read_text(holder.definition(name)),
                "digest": started["digest"],
                "started": started["time"],
                "loaded": started.get("loaded"),
                "outdated": started.get("outdated", False),
                "pools": health[name].get("pools", []) if name in health else [],
                "drain_timeout": drain.get("timeout") if isinstance(drain, dict) else None,
                "files": {
                    path.name: read_text(path) for path in layout.service_files(name).glob("[!.]*") if path.is_file()
                },
                "compared_secrets": list(wanted),
                "stale_secrets": [
                    *(key for key, value in wanted.items() if read_text(layout.secret(name, key)) != value),
                    *(key for key in made.get(name, []) if not layout.secret(name, key).exists()),
                ],
            }
    return found


def logs(layout: Layout, names: list[str], lines: int) -> dict[str, str]:
    seen = observe(layout)
    return {name: manager(layout, seen[name]["manager"]).log(name, lines) for name in names if name in seen}
