"""A watch over a fake fleet, with a clock of its own."""

from contextlib import contextmanager

from gpufleet.report.entries import tally
from gpufleet.snapshot.records import Withdrawal
from gpufleet.validation.findings import all_well
from gpufleet.watch.alerts import as_text
from gpufleet.watch.healing import Decision, decide
from gpufleet.watch.rounds import Healed
from gpufleet.watch.store import open_store
from gpufleet.watch.summary import summarise
from gpufleet.watch.watcher import Watcher
from tests.plan.replicated import Replicated


class Watched(Replicated):
    """A gateway, and a replica of vLLM on GPU 0 of each host. Each round is of a watch that has just started."""

    def __init__(self, folder, letters="abc", **entry):
        super().__init__(letters, edge=True, **entry)
        self.deploy()
        for gpu in (gpu for one in self.snapshots.values() for gpu in one.driver.gpus):
            gpu.ecc_errors = 0
        self.database, self.now, self.max_out = folder / "watch.sqlite", 1_800_000_000.0, "100%"

    @contextmanager
    def watcher(self, has_webhook=True, max_bytes=10**8):
        with open_store(self.database, max_bytes) as store:
            yield Watcher(store, has_webhook, 60)

    def found(self, memory=None, **options):
        findings = self.findings(**options)
        self.decision = decide(findings, self.validation, memory, self.max_out, self.now) if memory else Decision()
        returning = [(name, one) for name, own in self.decision.returns.items() for one in own]
        given = {"ok": all_well(findings, False), "tally": tally(findings), "notes": self.decision.notes}
        return summarise(findings, self.validation, returning, steps=self.decision.steps, **given)

    def round(self, heal=False, has_webhook=True, **options):
        """Return the alerts' texts. With `heal`, the hosts then are as healing would leave them."""
        self.now += 60
        with self.watcher(has_webhook) as watcher:
            self.alerts = watcher.take(self.found(heal and watcher.memory, **options), self.now)
            for out in self.decision.withdrawals:
                for one in out.members:
                    self.withdraw(one.host, out.reason, one.name)
            for name, services in self.decision.returns.items():
                for one in services:
                    self.put_back(name, one)
            withdrawn = [(one.host, one.name) for out in self.decision.withdrawals for one in out.members]
            watcher.take_healed(Healed(done=self.decision.steps, withdrawn=withdrawn), self.now)
        return list(map(as_text, self.alerts))

    def heads(self, **options):
        return [text.splitlines()[0] for text in self.round(**options)]

    def notes(self, name):
        return "; ".join(self.decision.notes.get(name, []))

    def spoil(self, *names, gpu=0, errors=2):
        for name in names:
            self.snapshots[name].driver.gpus[gpu].ecc_errors = errors

    def withdraw(self, name, reason="GPU 0: 2 uncorrected ECC errors", service="chat"):
        snapshot = self.snapshots[name]
        self.was = getattr(self, "was", {}) | {name: (dict(snapshot.services), list(snapshot.listeners))}
        snapshot.withdrawn[service] = Withdrawal(reason=reason, gpus=snapshot.remembered(service).gpus, time=self.now)
        self.stop(name, service, enabled=False)

    def put_back(self, name, service):
        snapshot = self.snapshots[name]
        del snapshot.withdrawn[service]
        snapshot.services, snapshot.listeners = self.was[name]

    def out(self):
        return "".join(name for name, one in self.snapshots.items() if one.withdrawn)
