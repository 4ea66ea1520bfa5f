"""A fake fleet whose hosts share entries of vLLM, and that can be deployed again and again."""

from gpufleet.plan.build import make_plan
from gpufleet.plan.changes import Changes
from gpufleet.plan.refusals import refusals
from gpufleet.report.plan import host_document
from tests.fakes import FakeFleet, after_deploy, bare, driver, fleet_of, sized

CHAT = {"kind": "vllm", "name": "chat", "model": "org/model"}
GATEWAY = {"device": "cpu", "serve": [{"kind": "gateway"}]}


class Replicated(FakeFleet):
    """Each host named by a letter has `cards` A100s. Nothing is deployed at first."""

    def __init__(self, letters="abc", cards=2, edge=False, **entry):
        super().__init__({})
        self.entry, self.drivers = CHAT | entry, {}
        if edge:
            self.hosts["edge"], self.snapshots["edge"] = dict(GATEWAY), bare(200)
        for name in letters:
            self.add(name, driver([0] * cards))

    def add(self, name, gpus, **snapshot):
        number = len(self.hosts) + 1
        self.hosts[name], self.drivers[name] = {"serve": [self.entry]}, gpus
        found = bare(number, **{"driver": gpus.model_copy(deep=True), "models": sized()} | snapshot)
        self.snapshots[name] = found.model_copy(update={"interfaces": {found.ssh_address: "eth0"}})

    def _answering(self):
        return {name: one for name, one in self.snapshots.items() if not self.hosts[name].get("maintenance")}

    def plan(self, limit=None):
        fleet, snapshots = fleet_of(self.hosts), self._answering()
        asked = fleet.with_addressed(limit or list(self.hosts))
        return make_plan(fleet, {name: snapshots[name] for name in asked if name in snapshots})

    def deploy(self, limit=None):
        for name, plan in self.plan(limit).items():
            if plan.snapshot and name in (limit or self.hosts):
                assert not refusals(Changes.of(plan, self.workspace))
                plan.snapshot.driver = self.drivers.get(name, plan.snapshot.driver)
                self.snapshots[name] = after_deploy(plan)
        for name in (name for name, data in self.hosts.items() if data.get("maintenance")):
            for service in self.snapshots[name].services:
                self.stop(name, service)
        return self

    def where(self, limit=None):
        """Such as "a:chat a:chat-2 b:chat"."""
        hosts = [host for host in self.plan(limit).values() if host.host.deployed and host.host.name != "edge"]
        return " ".join(f"{one.host}:{one.name}" for host in hosts for one in host.services)

    def shown(self, name, limit=None):
        return host_document(
            self.plan(limit), name, limit or list(self.hosts), None, fleet_of(self.hosts, self.workspace)
        )

    def refusal(self, name, limit=None):
        return "\n".join(f"{one['message']}\n{one['fix']}" for one in self.shown(name, limit)["problems"])

    def steps(self):
        return {name: steps for name in self.hosts if (steps := self.shown(name)["changes"])}

    def faults(self, **options):
        return [(one.host, one.check) for one in self.findings(**options) if one.status in ("fail", "unknown")]
