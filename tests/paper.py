"""Fleets on paper, for the pure parts: snapshots and trial results are data, so a test can write them."""

from gpufleet.agent.common import Failure
from gpufleet.fleet.fleet import build_fleet
from gpufleet.plan.build import make_plan
from gpufleet.plan.changes import Changes
from gpufleet.probe.snapshot import Card, Driver, Snapshot
from gpufleet.validation.engine import Validation
from gpufleet.validation.registry import known_ids, load_checks, select_checks
from gpufleet.validation.run import plan_trials
from tests.support import ROOT

WORKER = {"name": "w", "model": "org/model"}
TORCHSERVE = {"name": "ts", "models": {"m": {"handler": "models/text_classifier.py", "sample": "text"}}}
EXTENSIONS = {
    "ops": ["cpu_adam"],
    "accelerator": "cpu",
    "built_for_torch": "2.14",
    "built_for_cuda": "13.0",
    "torch": "2.14.1+cu130",
    "torch_cuda": "13.0",
}


def fleet_of(hosts, workspace=ROOT):
    return build_fleet(hosts, workspace, known_ids(load_checks(workspace)))


def driver(used=(0,), version="580.95.05", **card):
    defaults = {"name": "A100", "capability": (8, 0), "total_mib": 40960} | card
    cards = [Card(index=index, uuid=f"GPU-{index:036}", used_mib=mib, **defaults) for index, mib in enumerate(used)]
    return Driver(version=version, cards=cards)


def bare(number=1, **changes):
    """Its address is never called."""
    fields = {
        "paths": {"prefix": "/opt/gpufleet", "user": "gpufleet"},
        "root": True,
        "login": "root",
        "login_uid": 0,
        "service_uid": 999,
        "ssh_address": f"192.0.2.{number}",
        "machine": "Linux x86_64",
        "glibc": "2.36",
        "cpu_type": "some",
        "systemd": True,
        "driver": Driver(error="no NVIDIA driver is installed"),
        "disks": [{"path": "/opt/gpufleet", "free": 10**11, "device": 1}],
    }
    return Snapshot.model_validate(fields | changes)


def after_deploy(plan):
    """The snapshot of a host that has taken that plan."""
    running = {"state": "running", "pid": 7, "uptime": 1000, "exits": [], "enabled": True}
    services = {
        entry["name"]: entry | running | {"overrides": [], "stale_secrets": []} for entry in plan.release["services"]
    }
    listeners = [
        {
            "address": one.bind,
            "port": one.port,
            "uid": 999,
            "pid": 7,
            "env": one.process.env,
            "command": ["java", "-ncs"],
        }
        for one in plan.services
    ]
    keys = [ref.label for one in plan.services for ref in one.spec.model_refs()]
    keys += [archive.file for one in plan.services for archive in one.spec.archives(one.workspace)]
    stack = plan.stack.to_json() | {"name": plan.stack.lock.name, "count": 135, "changes": [], "extensions": EXTENSIONS}
    found = {"services": services, "listeners": listeners, "release": plan.release, "stack": stack}
    found |= {"built_stacks": [plan.stack.id], "models": {key: {"fault": None, "replace": False} for key in keys}}
    return Snapshot.model_validate(plan.snapshot.model_dump() | found)


def _good_result(service, trial):
    workers = {peer.url: ["w", "model"] for peer in service.callees if peer.listener}
    model = {"registered": True, "wanted": 1, "workers": ["READY"], "prediction": {"error": None}}
    return {"error": None} | {
        "fastchat.registry": {"workers": workers, "models": ["model", "w"]},
        "fastchat.worker": {"models": ["w", "model"]},
        "fastchat.generate": {"text": " 17, 18, 19,"},
        "web.answers": {"status": 401},
        "torchserve.java": {"major": 17},
        "torchserve.snapshots": {"files": []},
        "torchserve.examine": {"key_refused": None, "renewed": [], "open": False, "models": {"m": model}},
    }.get(trial.action, {})


class PaperFleet:
    """A healthy, deployed fleet. A test then spoils its inventory, `snapshots` or `results`."""

    def __init__(self, hosts, workspace=ROOT, **snapshot_changes):
        self.hosts, self.workspace = hosts, workspace
        self.snapshots = {name: bare(number, **snapshot_changes) for number, name in enumerate(hosts, 1)}
        self.snapshots |= {name: after_deploy(plan) for name, plan in self.plan().items() if plan.release}
        self.results = {}

    def plan(self):
        return make_plan(fleet_of(self.hosts, self.workspace), self.snapshots)

    def changes(self, name):
        return Changes.of(self.plan()[name], self.workspace)

    def stop(self, host, service, **state):
        snapshot = self.snapshots[host]
        snapshot.services[service] = snapshot.services[service].model_copy(
            update={"state": "stopped", "pid": None} | state
        )
        snapshot.listeners = [
            one for one in snapshot.listeners if not one.env["GPUFLEET_SERVICE"].endswith(f"/{service}")
        ]

    def findings(self, limit=None, only=None):
        plan, checks = self.plan(), load_checks(self.workspace)
        hosts, selected = limit or list(self.hosts), select_checks(checks, only)
        results = {
            (service, label): _good_result(service, trial) | self.results.get((service.host, service.name, label), {})
            for (service, label), trial in plan_trials(plan, hosts, selected).items()
        }
        silent = {name: Failure("no answer", "Bring it back.") for name in self.hosts if name not in self.snapshots}
        validation = Validation(fleet_of(self.hosts, self.workspace), plan, checks, silent, results)
        return validation.findings(hosts, selected)

    def only_fault(self, status, host, check, **options):
        """Assert that this is the one finding that neither passed nor was skipped, and return its text."""
        faults = [finding for finding in self.findings(**options) if finding.status not in ("pass", "skip")]
        assert [(fault.status, fault.host, fault.check) for fault in faults] == [(status, host, check)], faults
        return f"{faults[0].message}\n{faults[0].fix}"


def three_hosts():
    return {
        "ctl": {"fastchat_controller": {}, "fastchat_api": {}},
        "one": {"device": "cpu", "fastchat_workers": [dict(WORKER)]},
        "two": {"device": "cpu", "fastchat_workers": [dict(WORKER)], "torchserve": [dict(TORCHSERVE)]},
    }
