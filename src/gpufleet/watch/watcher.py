"""What a watch knows between its rounds: it takes each round in, saves it, and says what is to be told."""

import time

from gpufleet.report.entries import FAULTS
from gpufleet.report.machines import gauge, label
from gpufleet.watch.alerts import Alert, alerts_of
from gpufleet.watch.changes import ROUND, Event, advance, restarts
from gpufleet.watch.healing import FORGIVEN_SECONDS
from gpufleet.watch.rounds import Healed, Result, Round
from gpufleet.watch.store import Store


class Watcher:
    def __init__(self, store: Store, has_webhook: bool, interval: float) -> None:
        self.store, self.memory, self.interval = store, store.memory, interval
        self._metrics = self._page = ""
        self._round_ok = True
        # Once it has had one, alerts wait for it, also those of a watch that someone runs by hand without.
        if has_webhook and not self.memory.has_webhook:
            self.memory.has_webhook = True
            # Faults that only a terminal has seen are news to it.
            store.save(time.time(), [], {key: one for key, one in store.results.items() if one.status not in FAULTS})

    def take(self, found: Round, now: float) -> list[Alert]:
        memory = self.memory
        results, events = advance(self.store.results, found, now)
        events += restarts(memory.hosts, found, events)
        known = set(found.known)
        memory.hosts = {name: one for name, one in (memory.hosts | found.hosts).items() if name in known}
        memory.out = {name: out for name, out in (memory.out | found.out).items() if out and name in known}
        memory.attempts = {
            name: recent
            for name, steps in memory.attempts.items()
            if (recent := {step: times for step, times in steps.items() if now - times[-1] < FORGIVEN_SECONDS})
        }
        for name, step in found.steps:  # before it is made, in case that ends the watch
            times = memory.attempts.setdefault(name, {}).setdefault(step, [])
            times[:] = [*times[-15:], now]
        alerts = alerts_of(events, found.notes, now)
        self.store.save(now, alerts, results, found)
        self._metrics, self._page, self._round_ok = found.metrics, found.page, True
        return alerts

    def take_failure(self, message: str, fix: str, now: float) -> list[Alert]:
        """Of a round that could not be made. All else stays as it was last seen."""
        fault = Result(host="", check=ROUND, status="fail", message=message, fix=fix, since=now)
        self._round_ok = False
        if fault.key in self.store.results:
            return []
        alerts = alerts_of([Event("appeared", fault)], {}, now)
        self.store.save(now, alerts, self.store.results | {fault.key: fault})
        return alerts

    def take_healed(self, healed: Healed, now: float) -> list[Alert]:
        for name in (name for name, step in healed.done if step == "take out"):
            self.memory.attempts.get(name, {}).pop("take out", None)  # only a failed one makes the next wait
        for name, service in healed.withdrawn:
            self.memory.out[name] = sorted({*self.memory.out.get(name, []), service})
        for name, step in healed.put_off:
            if earlier := self.memory.attempts[name].pop(step)[:-1]:
                self.memory.attempts[name][step] = earlier
        events = [
            Event("healing failed", Result(host=name, check="watch.heal", status="fail", message=message, fix=fix))
            for name, (message, fix) in healed.failures.items()
        ]
        alerts = alerts_of(events, {}, now)
        self.store.save(now, alerts)
        return alerts

    def page(self, path: str) -> str:
        if path != "/metrics":
            return self._page
        out = [f"{{host={label(host)},service={label(one)}}} 1" for host, own in self.memory.out.items() for one in own]
        own = [
            *gauge("withdrawn", "1 for a service that healing has taken off a faulty GPU.", out),
            *gauge("watch_round_ok", "0 if the last round could not be made.", [f" {int(self._round_ok)}"]),
            *gauge("watch_interval_seconds", "The time between two rounds.", [f" {self.interval}"]),
            *gauge(
                "watch_alerts_waiting", "Alerts that the webhook has not taken.", [f" {self.store.count_waiting()}"]
            ),
        ]
        return "\n".join(filter(None, [self._metrics, *own])) + "\n"
