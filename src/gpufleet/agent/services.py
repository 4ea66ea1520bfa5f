"""Observing, starting, stopping and waiting for the services of the current release."""

from __future__ import annotations

import math
import os
import time
from contextlib import suppress
from typing import Iterable

from . import processes, trials
from .common import PROGRESS_SECONDS, Failure, Json, say
from .disk import read_record, read_text, write_record
from .layout import Layout
from .prefix import locked, owner
from .supervisor import Supervisor
from .systemd import Systemd

LOG_LINES = 30
CRASHES_TO_GIVE_UP = 2


def manager(layout: Layout, name: str) -> Systemd | Supervisor:
    return Systemd(layout) if name == Systemd.name else Supervisor(layout)


def current(layout: Layout) -> dict[str, Json]:
    release = read_record(layout.current / "release.json") or {"services": []}
    return {service["name"]: service for service in release["services"]}


def observe(layout: Layout, secrets: Json | None = None) -> dict[str, Json]:
    """Every service that either manager holds for this prefix. `secrets` has values to compare with the stored."""
    found = {}
    for holder in (Systemd(layout), Supervisor(layout)):
        for name, seen in holder.observe().items():
            configured = seen.pop("configured_env", None)
            wanted = (secrets or {}).get(name, {})
            started = read_record(layout.started(name)) or {}
            found[name] = {
                "overrides": [],
                **seen,
                "manager": holder.name,
                "uptime": processes.uptime_of(seen["pid"]) if seen["pid"] else None,
                "env": (processes.environment_of(seen["pid"]) if seen["pid"] else None) or configured,
                "definition": read_text(holder.definition(name)),
                "digest": started.get("digest"),
                "outdated": started.get("outdated", False),
                "files": {
                    path.name: read_text(path) for path in layout.service_files(name).glob("*") if path.is_file()
                },
                "stale_secrets": [key for key, value in wanted.items() if read_text(layout.secret(name, key)) != value],
            }
    return found


def start(layout: Layout, service: Json) -> None:
    work = layout.work(service["name"])
    layout.var.mkdir(exist_ok=True)
    work.mkdir(mode=0o700, exist_ok=True)
    ids = owner(layout.user)
    if ids and work.stat().st_uid != ids[0]:
        for path in [work, *work.rglob("*")]:
            os.lchown(path, *ids)
    began = time.time()
    manager(layout, service["manager"]).start(service["name"], service["definition"])
    write_record(layout.started(service["name"]), {"digest": service["digest"], "time": began})


def outdate(layout: Layout, names: Iterable[str]) -> None:
    """Files that these services have loaded are about to be replaced, so the next switch must restart them."""
    for name in names:
        record = read_record(layout.started(name))
        if record:
            write_record(layout.started(name), {**record, "outdated": True})


def restart(layout: Layout, names: list[str]) -> None:
    with locked(layout):
        seen = observe(layout)
        for name, service in current(layout).items():
            if name in names:
                say(f"restarting {name}")
                if name in seen:
                    manager(layout, seen[name]["manager"]).stop(name)
                start(layout, service)


def stop_all(layout: Layout) -> None:
    order = list(current(layout))
    seen = observe(layout)
    # In reverse, so that workers can still tell their controller that they are leaving.
    for name in sorted(seen, key=lambda name: -order.index(name) if name in order else 1):
        say(f"stopping {name}")
        manager(layout, seen[name]["manager"]).stop(name)
    Supervisor(layout).quit_if_idle()


def logs(layout: Layout, names: list[str], lines: int) -> dict[str, str]:
    seen = observe(layout)
    return {name: manager(layout, seen[name]["manager"]).log(name, lines) for name in names if name in seen}


def wait(layout: Layout, wanted: list[Json]) -> None:
    """Return when every service passes its `ready` trials. Fail at its deadline, or once it plainly will not."""
    began = reported = time.monotonic()
    crashes_before = {name: len(seen["exits"]) for name, seen in observe(layout).items()}
    pending = {service["name"]: service for service in wanted}
    waited_for, failures = set(), []
    while pending:
        seen = observe(layout)
        elapsed = time.monotonic() - began
        report = time.monotonic() - reported > PROGRESS_SECONDS
        for name, service in list(pending.items()):
            results = trials.run(service["ready"]).values()
            result = next((result for result in results if result["error"]), None)
            state = seen.get(name, {"state": "stopped", "exits": []})
            if result is None and state["state"] == "running":
                del pending[name]
                if name in waited_for:
                    say(f"{name} answers")
                continue
            waited_for.add(name)
            reason = result["error"] if result else f"it is {state['state']}"
            if len(state["exits"]) - crashes_before.get(name, 0) >= CRASHES_TO_GIVE_UP:
                verdict = f"keeps exiting ({state['exits'][-1]})"
            elif state["state"] == "stopped" or (result and elapsed >= result.get("patience", math.inf)):
                verdict = f"does not answer: {reason}"
            elif elapsed > service["start_timeout"]:
                verdict = f"does not answer after {service['start_timeout']} s (`start_timeout`): {reason}"
            else:
                if report:
                    say(f"waiting for {name} ({elapsed:.0f} s): {reason}")
                continue
            del pending[name]
            failures.append(f"{name} {verdict}. Its log ends:\n{_end_of_log(layout, name)}")
        if report:
            reported = time.monotonic()
        if pending:
            time.sleep(1)
    if failures:
        raise Failure("\n".join(failures), "Mend what the log shows, and deploy again. `invoke logs` has more of it.")


def _end_of_log(layout: Layout, name: str) -> str:
    text = ""
    with suppress(Failure):
        text = logs(layout, [name], LOG_LINES).get(name, "")
    return "\n".join(f"    {line}" for line in text.splitlines() or ["(it is empty)"])
