"""Records as format 1 has them. Users have these on disk, so they must open unchanged in every later release."""

import getpass
import importlib
import inspect
import json
import time

from gpufleet.agent import trials
from gpufleet.agent.core import history, processes
from gpufleet.agent.core.layout import Layout
from gpufleet.agent.probe import snapshot as probe
from gpufleet.settings import ModelRef
from gpufleet.snapshot.host import Snapshot
from gpufleet.snapshot.records import Firewall
from gpufleet.snapshot.system import DriverRecord
from gpufleet.stacks.bundle import Bundle
from gpufleet.stacks.lock import load_locks, read_lock
from gpufleet.stacks.wheels import KeptWheels
from tests.fakes import plan_of

EMPTY = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
MODEL = {"model": "org/m", "revision": "main", "commit": "c0ffee", "files": {"w.bin": {"size": 0, "sha256": EMPTY}}}
SERVICE = {
    "name": "w",
    "kind": "fastchat_worker",
    "manager": "supervisor",
    "digest": "d1",
    "definition": "",
    "files": {},
    "env": {},
    "gpus": ["GPU-1"],
    "allotted_ports": {"port": [21002, 21003]},
}
PREFIX = {
    "gpufleet.json": {"created_users": []},
    "releases/r1/release.json": {"id": "r1", "stack": "s1", "addresses": {"ctl": "192.0.2.1"}, "services": [SERVICE]},
    "stacks/s1/stack.json": {
        "id": "s1",
        "lock_digest": "l1",
        "build": {"accelerator": "cpu", "ops": ["cpu_adam"], "architectures": [], "cpu_type": "c1"},
        "name": "cu130",
        "python": "3.11",
        "imports": ["torch"],
        "taken": 1.5,
        "packages": {"torch": {"version": "2.14.1", "listing": EMPTY, "overwritten": []}},
        "entries": [],
        "tools": {"bin/python": 1},
    },
    "state/w.json": {"digest": "d1", "time": 1.5},
    "models/org--m/main/gpufleet-model.json": MODEL,
}
PACKAGE = {"name": "p", "version": "1", "file": "p-1.whl", "sha256": EMPTY, "size": 0}
LOCK = {
    "automatic": False,
    "python": "3.11",
    "cuda": "13.0",
    "least_driver": 580,
    "least_glibc": "2.28",
    "architectures": [[9, 0]],
    "toolkit": "nvidia/cu13",
    "imports": ["torch"],
    "deepspeed_ops": {"cpu": [], "cuda": []},
    "installer": PACKAGE | {"subdir": "linux-64"},
    "conda": [],
    "pypi": [PACKAGE],
}


def write(path, record=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("" if record is None else json.dumps({"format": 1} | record))
    return path


def test_a_hosts_state(tmp_path):
    for name, record in PREFIX.items():
        write(tmp_path / name, record)
    write(tmp_path / "supervisor/programs/w.conf")
    write(tmp_path / "models/org--m/main/m/other.bin")
    (tmp_path / "current").symlink_to("releases/r1")
    (tmp_path / "releases/r1/stack").symlink_to("../../stacks/s1")
    settings = {"prefix": str(tmp_path), "user": getpass.getuser(), "models_dir": None, "managed": True, "local": True}
    found = probe.snapshot(settings, [], {"m": {"model": "org/m", "revision": "main"}}, [], {}, False, 60)
    snapshot = Snapshot.model_validate(found)
    snapshot.errors.pop("xids", None)
    assert (snapshot.errors, snapshot.installed, snapshot.services["w"].digest) == ({}, True, "d1")
    assert snapshot.remembered("w").allotted_ports == {"port": (21002, 21003)}
    assert snapshot.stack.changes[-1].message == "torch is missing"
    assert snapshot.models["m"].fault.endswith("w.bin is missing")


def test_a_lock_keeps_its_digest(tmp_path):
    """The digest names stack folders on hosts."""
    assert read_lock(write(tmp_path / "site.lock.json", LOCK)).digest == "af1ec24c24d2"


def test_a_bundle(tmp_path):
    write(tmp_path / "bundle.json", {"models": {"org/m@main": MODEL}})
    write(tmp_path / "files" / EMPTY / "blob")
    write(tmp_path / "files" / EMPTY / "p-1.whl")
    assert Bundle(tmp_path).manifest(ModelRef("org/m", "main")) == MODEL
    assert Bundle(tmp_path).has_stack(read_lock(write(tmp_path / "site.lock.json", LOCK)))


def test_a_deployed_host_keeps_its_stack_folder():
    """If this id changed, every such host would install its stack anew, and old bundles would be incomplete."""
    assert plan_of({"device": "cpu"}).stack.id == "cu130-684540c07d01"


def test_a_lock_of_format_2(tmp_path):
    extras = {"mii": {"imports": ["mii"], "pypi": [PACKAGE | {"name": "q", "sha256": "0" * 64}]}}
    lock = read_lock(
        write(tmp_path / "site.lock.json", LOCK | {"format": 2, "least_driver": "450.80.02", "extras": extras})
    )
    assert (lock.digest, lock.with_extras(["mii"]).imports) == ("af1ec24c24d2", ["torch", "mii"])
    assert lock.with_extras(["mii"]).digest != lock.digest


def test_a_lock_of_format_3(tmp_path):
    keys = ("python", "least_glibc", "installer", "conda", "pypi")
    light = {key: LOCK[key] for key in keys} | {"format": 3, "kinds": ["gateway"], "programs": ["haproxy"]}
    lock = read_lock(write(tmp_path / "site.lock.json", light))
    assert (lock.digest, lock.runnable_kinds, lock.cuda) == ("af1ec24c24d2", ("gateway",), None)
    assert len(read_lock(write(tmp_path / "site.lock.json", LOCK)).runnable_kinds) == 6


def test_a_catalogue_serves_a_lock_from_before_there_were_any(tmp_path):
    catalogue = {
        "version": "4.50.0",
        "model_types": {"AutoConfig": ["x"]},
        "quantizations": [],
        "caches_latents": False,
    }
    write(tmp_path / "stacks/transformers-4.50.0.json", catalogue)
    write(
        tmp_path / "stacks/site.lock.json", LOCK | {"pypi": [PACKAGE | {"name": "transformers", "version": "4.50.0"}]}
    )
    lock = load_locks(tmp_path)["site"]
    assert [lock.transformers.knows(name, "AutoConfig") for name in "xy"] == [True, False]
    assert (lock.digest, "catalogues" in lock.model_dump()) == ("af1ec24c24d2", False)


def test_a_built_wheel_in_the_workspace(tmp_path):
    file = {"file": "d.whl", "sha256": EMPTY, "size": 0}
    write(tmp_path / ".gpufleet-wheels/key/wheel.json", file)
    write(tmp_path / ".gpufleet-wheels/key/d.whl")
    assert KeptWheels(tmp_path).get("key")[1] == file
    (tmp_path / ".gpufleet-wheels/key/d.whl").write_text("damaged")
    assert KeptWheels(tmp_path).get("key") is None


def test_a_release_from_before_there_was_a_history_counts_as_good_and_can_be_gone_back_to(tmp_path):
    write(tmp_path / "releases/r1/release.json", PREFIX["releases/r1/release.json"])
    (tmp_path / "current").symlink_to("releases/r1")
    layout = Layout(str(tmp_path), "nobody")
    assert history.read(layout) == {"good": "r1", "previous": None, "deploy": None}
    ready = history.health_or_default(layout, history.serving(layout, "r1"))["w"]["ready"]
    assert trials.run(ready) == {"0": {"error": "it listens on no port"}}


def test_a_hosts_records(tmp_path):
    reasons = [{"check": "gpu.health", "message": "GPU 1 is lost"}]
    lease = {"token": "t", "who": "ada@desk (pid 7)", "since": "then", "session": None, "renewed": time.monotonic()}
    records = {
        "history": {"good": "r2", "previous": "r1", "deploy": "2026-01-01T00:00:00.000000+00:00"},
        "acceptance": {"state": "refused", "reasons": reasons, "basis": None, "findings": []},
        "lock": lease | {"boot": processes.boot_id()},
    }
    for name, record in records.items():
        write(tmp_path / f"state/host/{name}.json", record)
    settings = {"prefix": str(tmp_path), "user": getpass.getuser(), "models_dir": None, "managed": True, "local": True}
    snapshot = Snapshot.model_validate(probe.snapshot(settings, [], {}, [], {}, False, 60))
    assert (snapshot.history.previous, snapshot.quarantined, snapshot.acceptance.reasons) == ("r1", True, reasons)
    assert snapshot.lease.holder == "ada@desk (pid 7), since then"
    assert Firewall.model_validate({"format": 1, "ports": [1], "peers": {}, "further": [], "loaded": "d"}).intact
    assert DriverRecord.model_validate({"format": 1, "state": "installed", "boot": "b"}).state == "installed"


def test_the_trials_that_releases_store_keep_their_arguments():
    stored = {
        "fastchat.controller": "url",
        "fastchat.reaches_controller": "url",
        "fastchat.joined": "url controller_url",
        "draining.worker": "url controller_url flag",
        "draining.torchserve": "management key_file",
        "draining.engine": "url page statuses gauges key",
        "draining.gateway": "command user",
        "openai.ready": "url page statuses model samples check key",
        "web.answers": "url statuses",
        "torchserve.ready": "url samples management key_file",
        "mii.generate": "url prompt",
        "mii.ready": "url prompt expect",
        "fastchat_gates.worker": "url controller_url flag samples",
        "fastchat_gates.api": "url controller_url models key",
    }
    for action, arguments in stored.items():
        module, function = trials.path_of(action).rsplit(".", 1)
        signature = inspect.signature(getattr(importlib.import_module(f"gpufleet.agent.{module}"), function))
        assert signature.bind(**dict.fromkeys(arguments.split()), timeout=1)
