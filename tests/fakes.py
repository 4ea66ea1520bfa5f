"""Fake fleets, for the pure parts: snapshots and trial results are data, so a test can write them."""

from functools import cache

from pydantic import TypeAdapter

from gpufleet.agent.core.common import HostError
from gpufleet.agent.core.drift import reloadable_digest
from gpufleet.agent.protocol import results as result_types
from gpufleet.agent.trials import (
    collective,
    compute,
    fastchat,
    fastchat_tasks,
    gateway,
    mii,
    openai,
    shell,
    torchserve,
    web,
)
from gpufleet.fleet.fleet import build_fleet
from gpufleet.plan.build import make_plan
from gpufleet.plan.changes import Changes
from gpufleet.services import KINDS
from gpufleet.services.base import archives_of
from gpufleet.services.openai import OpenAIEngine
from gpufleet.snapshot.hardware import Driver, Gpu, GpuProcess
from gpufleet.snapshot.host import Snapshot
from gpufleet.validation.engine import Validation
from gpufleet.validation.load.outcome import NETWORK, TESTS
from gpufleet.validation.registry import load_checks, select_checks
from gpufleet.validation.rounds import rounds
from tests.support import ROOT

COMMIT = "a" * 40
# The checks that only an engine's own test file has a service for.
ENGINE_CHECKS = {kind.generate_check for kind in KINDS if issubclass(kind, OpenAIEngine)} | {"service.replicas"}
ENGINE_CHECKS |= {"gateway.routes", "gateway.certificate", "gateway.generate"}
# Those that need what a fake fleet lacks. test_platform.py, test_rdma.py and test_burn_in.py see them pass.
MACHINE_CHECKS = {"host.ecc", "host.pcie", "network.rdma", "network.gpudirect", *TESTS, NETWORK}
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
SPACE = {"total": 10**11, "available": 10**11}
GCC = {"name": "c++", "gcc": 11, "glibcxx": 29}


def tooling(torch="2.14.1", cuda="13.0", architectures=((8, 0),), **toolkit):
    tools = {
        "home": "/cuda",
        "version": cuda,
        "compiler": GCC,
        "nvcc_compiler": GCC,
        "ninja": True,
        "python_headers": True,
    }
    return {
        "torch": {"version": torch, "cuda": cuda, "code": {"binary": architectures}},
        "deepspeed": {},
        "toolkit": tools | toolkit,
    }


def fleet_of(hosts, workspace=ROOT, groups=None):
    return build_fleet(hosts, workspace, load_checks(workspace), groups)


def driver(used=(0,), version="580.95.05", **gpu):
    defaults = {"name": "A100", "capability": (8, 0), "total_mib": 40960, "persistent": True}
    defaults |= {"throttle_bits": 0, "pcie_lanes": (16, 16)} | gpu
    gpus = [Gpu(index=index, uuid=f"GPU-{index:036}", used_mib=mib, **defaults) for index, mib in enumerate(used)]
    return Driver(version=version, gpus=gpus)


def sized(parameters=6_738_415_616, **changes):
    """The state of a model that is on the host: by default Llama 2 7B."""
    size = {"family": "llama", "parameters": parameters, "stored": 2 * parameters, "heads": 32, "context": 4096}
    size |= {"cached_values": 2 * 32 * 4096} | changes
    return {"org/model@main": {"fault": None, "replace": False, "size": size}}


def plan_of(data, workspace=ROOT, **snapshot):
    return make_plan(fleet_of({"h": data}, workspace), {"h": bare(**snapshot)})["h"]


def workers(*changes):
    entries = [WORKER | {"name": f"w{index}"} | change for index, change in enumerate(changes)]
    return {"fastchat_controller": {}, "fastchat_workers": entries}


def flag(service, name):
    return service.process.command[service.process.command.index(name) + 1]


def bare(number=1, **changes):
    """Its address is never called."""
    fields = {
        "paths": {"prefix": "/opt/gpufleet", "user": "gpufleet"},
        "root": True,
        "login": "root",
        "login_uid": 0,
        "service_uid": 999,
        "ssh_address": f"192.0.2.{number}" if number < 255 else f"2001:db8::{number}",
        "machine": "Linux x86_64",
        "glibc": "2.36",
        "cpu_type": "some",
        "systemd": True,
        "nftables": True,
        "clock": {"began": 0, "ended": 0, "synchronized": True},
        "driver": Driver(error="no NVIDIA driver is installed", fault="no library"),
        "resources": {"memory": SPACE, "shm": SPACE, "login_limits": {}},
        "disks": [{"path": "/opt/gpufleet", "free": 10**11, "device": 1}] * 2,
    }
    return Snapshot.model_validate(fields | changes)


def seen_stack(stack):
    lock = stack.lock
    seen = {"id": stack.id, "name": lock.name, "lock_digest": lock.digest, "build": stack.build.to_json()}
    seen |= {"count": 135, "changes": [], "extensions": EXTENSIONS if lock.deepspeed_ops else None}
    return seen | (tooling(lock.version_of("torch"), lock.cuda, lock.architectures) if lock.has_torch else {})


def after_deploy(plan):
    """The snapshot of a host that has taken that plan."""
    running = {"state": "running", "pid": 7, "uptime": 1000, "exits": [], "enabled": True}
    running |= {"overrides": [], "stale_secrets": []}
    services = {
        entry["name"]: {key: entry[key] for key in ("manager", "env", "definition", "digest", "files")} | running
        for entry in plan.release["services"]
    }
    for entry in (entry for entry in plan.release["services"] if "reload" in entry):
        services[entry["name"]]["loaded"] = reloadable_digest(entry)
    for one in plan.services:
        services[one.name]["pools"] = one.spec.pools(one)
    listeners = [
        {
            "address": one.bind,
            "port": one.port,
            "uid": 999,
            "pid": 7,
            "env": one.process.env,
            "command": ["java", "-ncs"],
            "limits": {"files": 65536},
        }
        for one in plan.services
    ]
    keys = [ref.label for one in plan.services for ref in one.spec.model_refs()]
    keys += [archive.file for one in plan.services for archive in archives_of(one.spec, one.workspace)]
    stacks = {name: seen_stack(stack) for name, stack in plan.stacks.items()}
    driver = plan.snapshot.driver.model_copy(deep=True)
    for number, one in enumerate(plan.services):
        for gpu in (gpu for gpu in driver.gpus if gpu.uuid in [own.uuid for own in one.gpus]):
            gpu.processes.append(GpuProcess(pid=100 + number, mib=15000, lineage=[100 + number], service=str(one.work)))
            gpu.used_mib += 15000
    models = {key: {"fault": None, "replace": False} for key in keys}
    models |= {key: state.model_dump() for key, state in plan.snapshot.models.items()}
    models = {key: state | {"commit": state.get("commit") or COMMIT} for key, state in models.items()}
    found = {"driver": driver, "services": services, "listeners": listeners, "release": plan.release}
    found |= {"stack": stacks.pop(plan.release["stack"], None), "stacks": stacks}
    found |= {"built_stacks": list(plan.stacks), "models": models, "firewall": plan.firewall}
    found |= {"history": {"good": plan.release["id"]}, "placements": plan.placements}
    return Snapshot.model_validate(plan.snapshot.model_dump() | found)


def seen_route(replica, **changes):
    route = {"host": replica.host, "name": replica.name, "address": replica.bind, "port": replica.port}
    route |= {"models": replica.spec.served_names(replica.managed), "state": "up", "check": "", "stranger": 401}
    return route | changes


def _healthy(service, trial):
    """What a trial finds where all is well."""
    workers = {peer.url: ["w", "model"] for peer in getattr(service, "upstreams", []) if peer.listener}
    routes = [seen_route(one) for one in service.upstreams] if trial.function is gateway.routes else []
    model = {"registered": True, "wanted": 1, "workers": ["READY"], "prediction": {"error": None}}
    embeds = trial.arguments.get("declared") == "embed"
    task = "embed" if embeds else "generate"
    other_task = {"task": task, "untried": f"its task is to {task}"}
    text, vectors = {"text": " 17, 18, 19,"}, {"fault": None, "size": 384, "like": 0.8, "unlike": 0.1}
    rank = {"stage": "sum", "fault": None, "stuck": False}
    return {
        fastchat.controller: {"models": ["model", "w"]},
        fastchat.registry: {"workers": workers, "models": ["model", "w"]},
        fastchat.worker: {"models": ["w", "model"]},
        fastchat.api_stream: text,
        fastchat.api_embed: vectors,
        fastchat_tasks.generate: other_task if embeds else text,
        fastchat_tasks.embed: vectors if embeds else other_task,
        openai.generate: text | {"busy": None},
        openai.embed: vectors,
        gateway.routes: {"replicas": routes, "strangers": [401, 401], "passed_on": [], "certificate": None},
        mii.examine: text,
        compute.gpus: {"faults": []},
        compute.extension: {"op": trial.arguments.get("op"), "step": None, "ran": True, "gap": 1e-6},
        collective.all_reduce: rank | {"unreached": []},
        collective.within_host: {"ranks": [rank for _ in trial.arguments.get("uuids", [])]},
        shell.run: {"status": 0, "output": ""},
        web.answers: {"status": 401},
        torchserve.java: {"major": 17},
        torchserve.snapshots: {"files": []},
        torchserve.examine: {"key_refused": None, "renewed": [], "open": False, "models": {"m": model}},
    }[trial.function]


@cache
def _result_type(function):
    return TypeAdapter(getattr(result_types, function.__annotations__["return"]))


def fake_result(service, trial, changes):
    """The healthy result with a test's changes. It must be of the type that the agent's function returns."""
    result = {"error": None} | _healthy(service, trial) | changes
    _result_type(trial.function).validate_python(result, strict=True, extra="forbid")
    # As from a trial that raised, so that a check that reads more fails here too.
    return changes if set(changes) == {"error"} else result


class FakeFleet:
    """A healthy, deployed fleet. A test then spoils its inventory, `snapshots` or `results`."""

    def __init__(self, hosts, workspace=ROOT, **snapshot_changes):
        self.hosts, self.workspace = hosts, workspace
        self.snapshots = {name: bare(number, **snapshot_changes) for number, name in enumerate(hosts, 1)}
        self.snapshots |= {name: after_deploy(plan) for name, plan in self.plan().items() if plan.release}
        self.results, self.groups, self.answer = {}, {}, fake_result
        self.rises, self.load = {}, None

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

    def findings(self, limit=None, only=None, deep=False):
        fleet, checks = fleet_of(self.hosts, self.workspace, self.groups), load_checks(self.workspace)
        plan = make_plan(fleet, self.snapshots)
        hosts, selected = limit or list(self.hosts), select_checks(checks, only)
        self.calls, self.trials, self.rounds, made, results = {}, {}, [], {}, {}
        for trials in rounds(plan, checks, dict.fromkeys(hosts), selected, deep, 30, results):
            self.rounds.append(list(trials.values()))
            made |= trials
            for (subject, label), trial in trials.items():
                of_host = isinstance(subject, str)
                key = (subject, label.name) if of_host else (subject.host, subject.name, label.name)
                (self.trials if of_host else self.calls)[key] = trial
                results[subject, label] = self.answer(subject, trial, self.results.get(key, {}))
        silent = {name: HostError("no answer", "Bring it back.") for name in self.hosts if name not in self.snapshots}
        self.validation = Validation(fleet, plan, checks, silent, results, made, deep, self.rises, self.load)
        return self.validation.findings(hosts, selected)

    def said(self, check, **options):
        """The statuses and messages of one check, as one text."""
        found = [one for one in self.findings(only=check, **options) if one.check == check]
        return "\n".join(f"{one.status}: {one.message}" for one in found)

    def only_fault(self, status, host, check, **options):
        """Assert that this is the one finding that neither passed nor was skipped, and return its text."""
        faults = [finding for finding in self.findings(**options) if finding.status not in ("pass", "skip")]
        assert [(fault.status, fault.host, fault.check) for fault in faults] == [(status, host, check)], faults
        return f"{faults[0].message}\n{faults[0].fix}"


def unmanaged(runtime, data=(), **snapshot):
    environment = {"python": "3.10.4", **runtime}
    host = {"managed": False, "python": "/env/bin/python"} | dict(data)
    return FakeFleet({"h": host}, **{"environment": environment, "driver": driver()} | snapshot)


def three_hosts():
    cpu = {"device": "cpu", "peer_firewall": True}
    return {
        "ctl": {"peer_firewall": True, "fastchat_controller": {}, "fastchat_api": {}},
        "one": cpu | {"fastchat_workers": [dict(WORKER)]},
        "two": cpu | {"fastchat_workers": [dict(WORKER)], "torchserve": [dict(TORCHSERVE)]},
    }
