"""Which stack each service gets, and what a change to one service's stack touches."""

import json

import pytest

from gpufleet.fleet.fleet import InventoryError
from gpufleet.plan.changes import Changes
from gpufleet.plan.gathering import locks_for
from gpufleet.plan.refusals import missing_inputs, missing_packages, refusals
from gpufleet.plan.stack import least_driver
from gpufleet.report.plan import host_document, plan_text
from gpufleet.snapshot.stacks import Change, Proof
from gpufleet.stacks.bundle import Bundle
from gpufleet.validation.repairs import plan_repairs
from tests.fakes import WORKER, FakeFleet, after_deploy, bare, driver, fleet_of, plan_of
from tests.support import ROOT

LIGHT = "fastchat-light"
CONTROLLER, API, WEB = ({"kind": f"fastchat_{part}"} for part in ("controller", "api", "web"))
MII = {"name": "m", "model": "org/model"}
CLASSIC = {"fastchat_controller": {}, "fastchat_api": {}, "fastchat_workers": [WORKER]}


def worker(**keys):
    return {"kind": "fastchat_worker", **WORKER, **keys}


def gpus(*capabilities, version="580.95.05"):
    found = driver([0] * len(capabilities), version)
    for gpu, capability in zip(found.gpus, capabilities, strict=True):
        gpu.capability = capability
    return found


TWO = gpus((8, 0), (8, 0))


def names(plan):
    return {service.name.removeprefix("fastchat-"): service.lock.name for service in plan.services}


def deploy(fake):
    """Return the services that the deploy starts."""
    changes = fake.changes("h")
    assert refusals(changes) == []
    fake.snapshots["h"] = after_deploy(changes.plan)
    assert list(fake.changes("h").steps()) == []
    return list(changes.starts)


def write_lock(workspace, name, like, without=(), **keys):
    lock = json.loads((ROOT / f"stacks/{like}.lock.json").read_text())
    for key in ("conda", "pypi"):
        lock[key] = [package for package in lock[key] if package["name"] not in without]
    (workspace / "stacks").mkdir(exist_ok=True)
    lock = {key: value for key, value in (lock | keys).items() if value is not None}
    (workspace / f"stacks/{name}.lock.json").write_text(json.dumps(lock))


@pytest.mark.parametrize("machine", [{}, {"driver": TWO}, {"glibc": "2.17", "systemd": False}])
def test_a_controller_and_an_api_download_under_400_mb_and_compile_nothing(machine):
    plan = plan_of({"serve": [CONTROLLER, API]}, **machine)
    changes, packages = Changes.of(plan, ROOT), [one for stack in plan.stacks.values() for one in stack.lock.pypi]
    assert (plan.stack, refusals(changes), names(plan)) == (None, [], {"controller": LIGHT, "api": LIGHT})
    assert 100e6 < changes.download_size < 400e6
    assert [one.name for one in packages if not one.file.endswith(".whl") or one.name == "torch"] == []
    assert not {"CUDA_HOME", "JAVA_HOME", "DS_ACCELERATOR"} & set(plan.services[0].process.env)


@pytest.mark.parametrize("deep", [False, True])
def test_a_host_without_torch_validates_clean(deep):
    fake = FakeFleet({"h": {"serve": [CONTROLLER, API]}}, systemd=False)
    assert [one for one in fake.findings(deep=deep) if one.status not in ("pass", "skip") or one.cause] == []
    assert fake.said("stack.packages").count("pass: ") == 2


def test_a_host_with_one_stack_has_a_release_as_before():
    release = plan_of({"device": "cpu"} | CLASSIC).release
    assert release["stack"] == "cu130-684540c07d01"
    assert not {"stacks", "tools"} & release.keys()
    assert not any("stack" in entry for entry in release["services"])
    # As 046e669 named it.
    assert list(plan_of(CLASSIC | {"mii": [MII]}, driver=TWO).stacks) == ["cu130-f6258c76e3ac"]


@pytest.mark.parametrize(
    ("host", "own", "expected"),
    [
        ({"serve": [CONTROLLER, worker()]}, None, {"controller": LIGHT, "w": "cu130"}),
        ({"serve": [CONTROLLER, worker()], "stack": "cu128"}, "cu128", {"controller": LIGHT, "w": "cu128"}),
        ({"fastchat_controller": {}, "serve": [worker(stack="cu128")]}, "cu130", {"controller": "cu130", "w": "cu128"}),
        ({"fastchat_controller": {"stack": "auto"}}, "cu130", {"controller": LIGHT}),
        ({"fastchat_controller": {}, "stack": LIGHT, "serve": [worker()]}, LIGHT, {"controller": LIGHT, "w": "cu130"}),
    ],
)
def test_who_gets_which_stack(host, own, expected):
    plan = plan_of(host, driver=TWO)
    assert (plan.stack and plan.stack.lock.name, names(plan), plan.problems) == (own, expected, [])
    assert len(plan.stacks) == 2


def test_a_service_without_gpus_shares_the_torch_stack_of_one_with():
    plan = plan_of({"serve": [CONTROLLER, WEB, worker()]}, driver=TWO)
    assert plan.services[1].stack == plan.services[2].stack


@pytest.mark.parametrize("before", [[], [WORKER | {"stack": "cu128"}]])
def test_the_first_gpu_service_in_the_hosts_stack_restarts_no_other(before):
    fake = FakeFleet({"h": CLASSIC | {"fastchat_workers": before}}, driver=TWO)
    fake.hosts["h"]["fastchat_workers"] = [WORKER]
    assert deploy(fake) == ["w"]
    assert [one for one in fake.findings() if one.status in ("fail", "unknown")] == []
    fake.hosts["h"]["stack"] = "cu128"
    assert (len(deploy(fake)), len(fake.plan()["h"].stacks)) == (3, 1)


def test_each_service_gets_the_newest_stack_that_suits_its_own_gpus():
    host = {"serve": [CONTROLLER, worker(name="old", gpus=[0]), worker(name="new", gpus=[1])]}
    fake = FakeFleet({"h": host}, driver=gpus((7, 0), (9, 0)))
    plan = fake.plan()["h"]
    assert names(plan) == {"controller": LIGHT, "old": "cu128", "new": "cu130"}
    assert "not compiled for GPU 0" in plan.stack_of(plan.services[1]).passed_over["cu130"]
    assert str(least_driver(fleet_of({"h": host}).locks, plan.host, plan.snapshot)) == "580"
    assert [one for one in fake.findings() if one.status == "fail"] == []


def test_where_no_stack_suits_all_gpus_one_that_suits_enough_is_taken():
    plan = plan_of({"serve": [CONTROLLER, worker()]}, driver=gpus((6, 0), (9, 0)))
    assert (names(plan)["w"], [gpu.index for gpu in plan.services[1].gpus], plan.problems) == ("cu130", [1], [])


def test_a_service_keeps_its_stack_after_a_driver_upgrade_and_while_the_driver_is_broken():
    host = {"device": "auto", "serve": [CONTROLLER, worker()]}
    fake = FakeFleet({"h": host}, driver=gpus((8, 0), version="550.54.15"))
    stacks = list(fake.plan()["h"].stacks)
    fake.snapshots["h"].driver.version = "580.95.05"
    assert (names(fake.plan()["h"])["w"], list(fake.changes("h").steps())) == ("cu128", [])
    fake.snapshots["h"].driver = bare().driver
    assert (list(fake.plan()["h"].stacks), len(fake.plan()["h"].problems)) == (stacks, 1)


def test_with_device_auto_a_worker_falls_back_to_the_cpu():
    plan = plan_of({"device": "auto", "serve": [CONTROLLER, worker()]})
    assert (plan.stack_of(plan.services[1]).id, plan.on_gpus, plan.problems) == ("cu130-684540c07d01", False, [])


def test_an_unsuitable_stack_is_refused_with_one_that_suits():
    plan = plan_of({"serve": [CONTROLLER, worker(stack="cu130")]}, driver=gpus((8, 0), version="550.54.15"))
    assert [problem.check for problem in plan.problems] == ["driver.version"]
    assert plan.problems[0].fix.endswith('Or set "stack": "cu128" on w.')


@pytest.mark.parametrize(
    ("host", "words"),
    [
        ({"serve": [CONTROLLER | {"stack": "cu13"}]}, "serve[0].stack: unknown stack 'cu13'\n  fix: Did you mean"),
        (
            {"serve": [CONTROLLER, worker(stack=LIGHT)]},
            f"serve[1].stack: the stack {LIGHT} does not run fastchat_worker",
        ),
        (
            {"serve": [CONTROLLER | {"stack": "tools"}]},
            f"Name one that does: cu117, cu128-bloom, cu128, cu130, {LIGHT}.",
        ),
        (CLASSIC | {"stack": LIGHT}, f"h: stack: the stack {LIGHT} does not run fastchat_worker, the kind of w"),
        ({"serve": [CONTROLLER], "deepspeed_ops": ["cpu_adam"]}, "cpu_adam needs DeepSpeed"),
    ],
)
def test_a_stack_that_is_unknown_or_does_not_run_the_kind_is_a_bad_inventory(host, words):
    with pytest.raises(InventoryError) as error:
        fleet_of({"h": host})
    assert words in str(error.value)


@pytest.mark.parametrize("key", ["mii", "serve"])
@pytest.mark.parametrize("others", [CLASSIC, {"fastchat_controller": {}}, {"serve": [CONTROLLER, WEB, worker()]}])
def test_adding_and_removing_mii_restarts_no_other_service(others, key):
    fake = FakeFleet({"h": dict(others)}, driver=TWO)
    fake.hosts["h"][key] = [*others.get(key, []), MII | ({"kind": "mii"} if key == "serve" else {})]
    assert deploy(fake) == ["m"]
    plan = fake.plan()["h"]
    (stack,) = (plan.stack_of(one) for one in plan.services if one.name == "m")
    assert (stack.lock.version_of("deepspeed-mii"), "ragged_ops" in stack.build.ops) == ("0.3.3", True)
    assert [one for one in fake.findings() if one.status == "fail"] == []
    fake.hosts["h"] = others
    assert deploy(fake) == []


@pytest.mark.parametrize("others", [CLASSIC, {"fastchat_controller": {}}])
def test_removing_mii_from_the_hosts_own_stack_restarts_nothing(others):
    fake = FakeFleet({"h": others | {"mii": [MII]}}, driver=TWO)
    fake.hosts["h"] = others
    assert (fake.changes("h").stack_is_due, deploy(fake)) == (False, [])


def test_changing_one_services_stack_restarts_it_alone():
    fake = FakeFleet({"h": dict(CLASSIC)}, driver=TWO)
    fake.hosts["h"]["fastchat_workers"] = [WORKER | {"stack": "cu128"}]
    assert "not built from the present lock of cu128" in fake.said("stack.packages")
    assert deploy(fake) == ["w"]
    fake.hosts["h"] = CLASSIC
    assert (deploy(fake), len(fake.plan()["h"].stacks)) == (["w"], 1)


def test_the_hosts_stack_and_ops_still_move_all_its_services():
    fake = FakeFleet({"h": dict(CLASSIC)}, driver=TWO)
    for change in ({"stack": "cu128"}, {"deepspeed_ops": ["fused_lamb"]}):
        fake.hosts["h"] |= change
        assert (len(deploy(fake)), len(fake.plan()["h"].stacks)) == (3, 1)


def test_a_damaged_stack_is_named_and_its_repair_restarts_only_its_services():
    fake = FakeFleet({"h": {"serve": [CONTROLLER, worker()]}}, driver=TWO, systemd=False)
    seen = {stack.name: stack for stack in fake.snapshots["h"].stacks.values()}

    def steps():
        return [step.partition(":")[0] for step in plan_repairs("h", fake.findings(), fake.validation).steps]

    for name, restarts in ((LIGHT, ["restart fastchat-controller"]), ("cu130", ["restart w"]), ("tools", [])):
        seen[name].changes = [Change(package="requests", message="requests is missing")]
        assert f"{seen[name].id}: requests is missing" in fake.only_fault("fail", "h", "stack.packages")
        assert steps() == [f"restore the stack {name}", *restarts]
        seen[name].changes = []
    seen["cu130"].proof = Proof(imports={}, ops={"fused_adam": "undefined symbol"})
    assert steps() == ["rebuild the ops of cu130, and restart w"]
    seen["cu130"].proof, seen["cu130"].toolkit.version = None, "12.8"
    assert seen["cu130"].id in fake.only_fault("fail", "h", "toolkit.version")
    seen["cu130"].toolkit.version = "13.0"
    del fake.snapshots["h"].stacks[seen[LIGHT].id]
    fake.snapshots["h"].built_stacks.remove(seen[LIGHT].id)
    assert "stack.json is missing" in fake.only_fault("fail", "h", "stack.packages")
    assert steps()[-1] == "restart fastchat-controller"


def test_a_lost_release_or_link_is_written_anew_and_restarts_nothing():
    fake = FakeFleet({"h": {"serve": [CONTROLLER, API]}, "g": {"fastchat_controller": {}}})
    fake.snapshots["h"].release, fake.snapshots["h"].stacks, fake.snapshots["g"].stack = None, {}, None
    assert [(fake.changes(name).release_is_due, fake.changes(name).starts) for name in "hg"] == [(True, {})] * 2


@pytest.mark.parametrize("without", [("deepspeed", "gxx_impl_linux-64"), ("deepspeed", "torch")])
def test_an_engines_stack_costs_only_its_lock(tmp_path, without):
    """A worker stands for the engine. Its stack has CUDA, and no DeepSpeed and no toolkit."""
    keys = {"format": 3, "kinds": ["fastchat_worker"], "deepspeed_ops": None, "toolkit": None, "extras": {}}
    write_lock(tmp_path, "engine", "cu130", without, **keys, cuda="13.1")
    fake = FakeFleet({"h": {"fastchat_controller": {}, "serve": [worker()]}}, tmp_path, driver=TWO)
    plan = fake.plan()["h"]
    stack = plan.stack_of(plan.services[1])
    assert names(plan) == {"controller": "cu130", "w": "engine"}
    assert (stack.on_gpus, stack.build.ops, plan.stack.on_gpus) == (True, [], False)
    assert [one for one in fake.findings(deep=True) if one.status not in ("pass", "skip")] == []


def test_a_stack_without_cuda_is_the_default_on_a_cpu_and_refused_on_gpus(tmp_path):
    write_lock(tmp_path, "engine", LIGHT, kinds=["fastchat_worker"], pypi=[])
    assert names(plan_of({"device": "auto", "serve": [CONTROLLER, worker()]}, tmp_path))["w"] == "engine"
    assert names(plan_of({"serve": [CONTROLLER, worker()]}, tmp_path, driver=TWO))["w"] == "cu130"
    plan = plan_of({"serve": [CONTROLLER, worker(stack="engine")]}, tmp_path, driver=TWO)
    assert [problem.message for problem in plan.problems] == ["engine has no CUDA"]


def test_the_tools_stack_comes_only_with_supervisord_or_a_download():
    def new(data, **machine):
        changes = Changes.of(plan_of({"device": "cpu"} | data, **machine), ROOT)
        return [stack.lock.name for stack in changes.new_stacks], "tools" in changes.plan.release

    absent = {"models": {"org/model@main": {"fault": "it is missing", "replace": True}}}
    assert new(CLASSIC) == new({}, systemd=False) == new(CLASSIC | {"bundle": "b"}, **absent) == (["cu130"], False)
    assert new(CLASSIC, **absent) == (["cu130", "tools"], False)
    assert new(CLASSIC, systemd=False) == (["cu130", "tools"], True)


def fill(bundle, lock):
    for path in (bundle.path(package.to_json()) for package in lock.packages):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def test_a_bundle_from_before_the_tools_stack_still_deploys_and_validates(tmp_path):
    write_lock(tmp_path, "mine", "cu130", without=["hf-xet"])
    host = {"device": "cpu", "stack": "mine", "bundle": "bundle", "fastchat_controller": {}}
    fleet, bundle = fleet_of({"h": host}, tmp_path), Bundle(tmp_path / "bundle")
    fill(bundle, fleet.locks["mine"])
    changes = Changes.of(plan_of(host, tmp_path, systemd=False), tmp_path)
    assert (list(missing_inputs(changes)), "tools" in changes.plan.release) == ([], False)

    fake = FakeFleet({"h": host}, tmp_path, systemd=False)
    fill(bundle, fleet.locks["tools"])
    assert [one for one in fake.findings() if one.status not in ("pass", "skip")] == []
    assert (deploy(fake), "tools" in fake.plan()["h"].release) == ([], True)


def test_a_bundle_is_refused_for_each_stack_that_it_lacks(tmp_path):
    host = {"device": "cpu", "bundle": "bundle", "serve": [CONTROLLER, worker()]}
    changes = Changes.of(plan_of(host, tmp_path, systemd=False), tmp_path)
    fixes = ["Run `invoke bundle --stack cu130`.", f"Run `invoke bundle --stack {LIGHT}`.", "Run `invoke bundle`."]
    assert [problem.fix for problem in missing_packages(changes)] == fixes
    fleet = fleet_of({"h": host}, tmp_path)
    for lock in locks_for(fleet, fleet.hosts["h"], []):
        fill(changes.bundle, lock)
    assert list(missing_packages(changes)) == []
    assert [lock.name for lock in locks_for(fleet, fleet.hosts["h"], ["cu128"])] == [LIGHT, "cu128", "tools"]


def test_a_workspace_may_have_named_a_stack_of_its_own_tools(tmp_path):
    write_lock(tmp_path, "tools", "cu130", automatic=False)
    plan = plan_of({"device": "cpu", "stack": "tools", "fastchat_controller": {}}, tmp_path, systemd=False)
    assert (plan.stack.lock.has_torch, plan.tools.lock.has_torch, len(plan.stacks)) == (True, False, 2)


def test_plan_shows_each_stack_and_counts_shared_packages_once():
    plan = plan_of({"serve": [CONTROLLER, worker()]}, driver=gpus((8, 0), version="550.54.15"))
    document = host_document({"h": plan}, "h", ["h"], None, fleet_of({"h": plan.host.data}))
    assert (document["stack"], document["device"]) == (None, "cuda")
    assert [service["stack"] for service in document["services"]] == [LIGHT, "cu128"]
    text = "\n".join(map(str, plan_text({"h": document})))
    assert "  stack cu128 on cuda for w (driver 550.54.15" in text
    assert "    not cu130: cu130 needs driver 580" in text
    assert f"  will install the stack {LIGHT} in /opt/gpufleet" in text
    torch = sum(package.size for package in plan.services[1].lock.packages)
    assert 0 < Changes.of(plan, ROOT).download_size - torch < 30e6
