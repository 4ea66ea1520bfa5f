"""watch."""

import itertools
import os
import signal
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote

import gevent

from gpufleet.errors import UsageError
from gpufleet.inventory import require_file
from gpufleet.settings import with_port
from gpufleet.text import printable
from gpufleet.watch import webhook
from gpufleet.watch.alerts import Alert, as_text
from gpufleet.watch.server import serving
from gpufleet.watch.store import open_store
from gpufleet.watch.watcher import Watcher
from gpufleet.watch.worker import RoundFailed, Worker

FOLDER = ".gpufleet-watch"


def _say(text: str) -> None:
    print(f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} {printable(text)}".replace("\n", "\n    "), flush=True)


def _stop(*_: object) -> NoReturn:
    """At once, not in gevent's next turn: systemd ends the worker and its ssh too, which must not count as faults."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # invoke passes its own on
    raise SystemExit(0)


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
            is_refusal = isinstance(error, UsageError) and not self._has_begun
            # A watch that has run before is being restarted, with nobody to read why it does not start.
            if not is_refusal or self.watcher.store.results:
                message, _, fix = printable(str(error)).partition("\n  fix: ")
                self._tell(self.watcher.take_failure(message, fix, time.time()))
            if is_refusal:
                if self.hook:
                    self.hook.deliver()
                raise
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
        signal.signal(signal.SIGTERM, _stop)

        loop, ok, due = Watch(worker, watcher, hook), True, 0.0
        for _ in range(rounds) if rounds else itertools.count():
            time.sleep(max(0, due - time.monotonic()))
            due = time.monotonic() + interval
            ok = loop.round()
        if hook and not hook.deliver():
            _say(f"{store.count_waiting()} alerts wait in {path} for the next watch")
        return int(not ok)
