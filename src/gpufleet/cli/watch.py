"""watch."""

import itertools
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import gevent
from pydantic import BaseModel

from gpufleet.children import COMMAND_VARIABLE
from gpufleet.errors import UsageError
from gpufleet.inventory import require_file
from gpufleet.rollout.deadlines import STORED_STEP_SECONDS
from gpufleet.settings import with_port
from gpufleet.text import printable
from gpufleet.watch import webhook
from gpufleet.watch.alerts import Alert, as_text
from gpufleet.watch.rounds import Healed, Memory, Round
from gpufleet.watch.server import serving
from gpufleet.watch.store import open_store
from gpufleet.watch.watcher import Watcher

Reply = TypeVar("Reply", bound=BaseModel)
FOLDER = ".gpufleet-watch"
# An inventory may read anything, so it is loaded anew after these even if no file of it has changed.
WORKER_ROUNDS, WORKER_SECONDS = 100, 900
ROUND_SECONDS = 900
HEALING_SECONDS = 2 * STORED_STEP_SECONDS
EXIT_SECONDS = 10


class RoundFailed(Exception):
    pass


def _files(inventory: str) -> dict[Path, int]:
    """When each file that a round rests on was last written."""
    folder = Path(inventory) if os.path.isdir(inventory) else Path(inventory).parent
    beside = [
        Path(inventory),
        *Path().glob("*.py"),
        *(one for end in ("py", "ini", "y*ml") for one in folder.glob(f"*.{end}")),
    ]
    trees = [
        base / name
        for base in (Path(), folder)
        for name in ("checks", "stacks", "group_data", "group_vars", "host_vars")
    ]
    found = {}
    for path in [*beside, *(one for tree in trees for one in tree.rglob("*") if "__pycache__" not in one.parts)]:
        with suppress(OSError):
            found[path] = 0 if path.is_dir() and path != Path(inventory) else path.stat().st_mtime_ns
    return found


class Worker:
    """The watch's end of cli/watch_worker.py."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._process: subprocess.Popen[bytes] | None = None
        self._files: dict[Path, int] = {}
        self._began, self._rounds = 0.0, 0

    def _send(self, line: str) -> None:
        assert self._process and self._process.stdin
        with suppress(BrokenPipeError):  # its reply says why
            self._process.stdin.write(f"{line}\n".encode())
            self._process.stdin.flush()

    def _receive(self, kind: type[Reply], seconds: float) -> Reply:
        assert self._process and self._process.stdout
        line = None
        with gevent.Timeout(seconds, False):
            line = self._process.stdout.readline()
        if line and line.endswith(b"\n") and not line.startswith(b'{"error"'):
            return kind.model_validate_json(line)
        self.close()
        if line and line.endswith(b"\n"):
            raise UsageError(json.loads(line)["error"])
        cause = f"has not ended after {seconds:.0f} s" if line is None else "has crashed"
        raise RoundFailed(
            f"the process that validates {cause}\n  fix: Read the watch's log, and try `invoke validate`."
        )

    def round(self, memory: Memory) -> Round:
        files, is_old = _files(self._settings["inventory"]), time.monotonic() - self._began > WORKER_SECONDS
        if self._process is None or is_old or self._rounds >= WORKER_ROUNDS or files != self._files:
            self.close()
            env = {name: value for name, value in os.environ.items() if name != webhook.VARIABLE}
            # With -P, a file in the workspace does not stand in for a library.
            argv = [sys.executable, "-P", "-m", "gpufleet.cli.watch_worker"]
            self._process = subprocess.Popen(
                argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env | {COMMAND_VARIABLE: "heal"}
            )
            self._files, self._began, self._rounds = files, time.monotonic(), 0
            self._send(json.dumps(self._settings))
        self._rounds += 1
        self._send(memory.model_dump_json(exclude={"hosts"}))
        return self._receive(Round, ROUND_SECONDS + 10 * self._settings["timeout"])

    def healed(self) -> Healed:
        return self._receive(Healed, HEALING_SECONDS)

    def close(self, seconds: float = EXIT_SECONDS) -> None:
        """A step that it has begun ends on its host."""
        process, self._process = self._process, None
        if process and process.stdin and process.stdout:
            with suppress(BrokenPipeError):
                process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            process.kill()
            process.wait(EXIT_SECONDS)
            process.stdout.close()


def _say(text: str) -> None:
    print(f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} {printable(text)}".replace("\n", "\n    "), flush=True)


class Watch:
    def __init__(self, worker: Worker, watcher: Watcher, hook: webhook.Webhook | None) -> None:
        self.worker, self.watcher, self.hook = worker, watcher, hook
        self._has_begun, self._said = False, ""
        self._notes: dict[str, list[str]] = {}

    def _tell(self, alerts: list[Alert]) -> None:
        for alert in alerts:
            _say(as_text(alert))
        if alerts and self.hook:
            self.hook.wake()

    def round(self) -> bool:
        """Return whether nothing has failed."""
        try:
            found = self.worker.round(self.watcher.memory)
            self._has_begun = True
            self._tell(alerts := self.watcher.take(found, time.time()))
            for name, notes in found.notes.items():
                if notes != self._notes.get(name) and not any(
                    name in one["hosts"] and notes[0] in as_text(one) for one in alerts
                ):
                    _say(f"healing on {name}: {'; '.join(notes)}")
            summary, self._notes = f"{'OK' if found.ok else 'FAILED'}: {found.tally}", found.notes
            if summary != self._said:  # a quiet fleet makes a quiet log
                _say(summary)
            self._said = summary
            if found.steps:
                self._tell(self.watcher.take_healed(self.worker.healed(), time.time()))
        except (UsageError, RoundFailed) as error:
            if isinstance(error, UsageError) and not self._has_begun:
                raise
            message, _, fix = printable(str(error)).partition("\n  fix: ")
            self._tell(self.watcher.take_failure(message, fix, time.time()))
            self._said = ""
            return False
        return found.ok


def watch(
    inventory: str,
    limit: str | None,
    interval: float,
    rounds: int | None,
    heal: bool,
    max_out: str,
    port: int | None,
    listen: str,
    database: str | None,
    max_mb: int,
    timeout: int,
) -> int:
    require_file(inventory)
    url = webhook.checked_url(os.environ.get(webhook.VARIABLE, ""))
    path = Path(
        database or Path(FOLDER, f"{quote(os.path.relpath(inventory), safe='').replace('%2F', '-')[-200:]}.sqlite")
    )
    settings = {"inventory": inventory, "limit": limit, "heal": heal, "max_out": max_out, "timeout": timeout}
    with ExitStack() as resources:
        store = resources.enter_context(open_store(path, max_mb * 10**6))
        watcher, worker = Watcher(store, bool(url), interval), Worker(settings | {"serves": bool(port)})
        resources.callback(worker.close, 1)
        if port:
            resources.enter_context(serving(listen, port, watcher.page))
            _say(f"serving http://{with_port(listen, port)}/ and /metrics")
        hook = webhook.Webhook(url, store) if url else None
        main = gevent.getcurrent()
        if hook:
            delivering = gevent.spawn(hook.keep_delivering)
            delivering.link_exception(lambda failed: main.throw(failed.exception))
            resources.callback(delivering.kill)
        else:
            _say(f"{webhook.VARIABLE} is not set, so alerts are only shown here")
        gevent.signal_handler(signal.SIGTERM, gevent.kill, main, SystemExit(0))

        loop, ok, due = Watch(worker, watcher, hook), True, 0.0
        for _ in range(rounds) if rounds else itertools.count():
            time.sleep(max(0, due - time.monotonic()))
            due = time.monotonic() + interval
            ok = loop.round()
        if hook and not hook.deliver():
            _say(f"{store.count_waiting()} alerts wait in {path} for the next watch")
        return int(not ok)
