import pytest

from gpufleet.snapshot.stacks import Change, Proof
from gpufleet.snapshot.tooling import BuildLocks
from gpufleet.validation.repairs import plan_repairs
from tests.fakes import WORKER, FakeFleet, driver, tooling, unmanaged, workers


def repairs(fleet, host="one"):
    findings = fleet.findings([host])
    return plan_repairs(host, findings, fleet.validation)


def lock_at(path, **evidence):
    return BuildLocks(locks=[{"path": path, "owner": "ada", "filesystem": "ext4"} | evidence])


def test_a_healthy_host_needs_nothing(fake):
    assert (repairs(fake).steps, repairs(fake).left) == ([], [])


def test_a_stale_lock_goes_and_only_what_waited_on_it_restarts(fake):
    lock = "/opt/gpufleet/var/w/torch_extensions/py311_cu128/op/lock"
    fake.snapshots["one"].build_locks = lock_at(lock)
    assert repairs(fake).steps == [f"remove the stale lock {lock}"]
    fake.stop("one", "w", state="running", pid=7)
    assert (repairs(fake).restarts, repairs(fake).left) == (["w"], [])


@pytest.mark.parametrize("evidence", [{"filesystem": "nfs"}, {"hidden_processes": True}, {"holders": [{"pid": 5}]}])
def test_a_lock_that_may_be_live_stays(fake, evidence):
    fake.snapshots["one"].build_locks = lock_at("/home/ada/.cache/torch_extensions/py310_cu121/op/lock", **evidence)
    assert repairs(fake).steps == []


def test_drift_is_restored_but_never_along_with_a_change_of_the_inventory(fake):
    fake.snapshots["one"].stack.changes = [Change(package="torch", message="torch is missing")]
    assert repairs(fake).steps[0] == "restore the stack cu130: torch is missing"
    fake.hosts["one"]["fastchat_workers"][0]["args"] = ["--new"]
    assert (repairs(fake).steps, "for `invoke deploy` to apply" in repairs(fake).withheld) == ([], True)


def test_ops_are_rebuilt_if_they_do_not_load_or_the_cpu_has_changed(fake):
    fake.snapshots["one"].stack.proof = Proof(imports={}, ops={"cpu_adam": "undefined symbol"})
    assert repairs(fake).steps == ["rebuild the ops of cu130, and restart w"]
    fake.snapshots["one"].cpu_type = "newer"
    assert any("install the stack" in step for step in repairs(fake).steps)


def test_a_wedged_worker_restarts_and_one_that_was_stopped_or_talks_garbage_does_not(fake):
    fake.results["one", "w", "generate"] = {"error": "it took the call, then was silent"}
    assert repairs(fake).steps == ["restart w"]
    fake.results["one", "w", "generate"] = {"text": "!!!!!!!!"}
    assert repairs(fake).steps == []
    fake.stop("one", "w")
    assert (repairs(fake).steps, [finding.check for finding in repairs(fake).left]) == ([], ["service.running"])


def test_hardware_is_left_to_the_operator():
    fleet = FakeFleet({"one": workers({})}, driver=driver())
    fleet.snapshots["one"].driver.gpus[0].ecc_errors = 1
    assert (repairs(fleet).steps, [finding.check for finding in repairs(fleet).left]) == ([], ["gpu.health"])


def test_on_an_unmanaged_host_only_locks_are_removed():
    built = {
        "ops": ["x"],
        "accelerator": "cpu",
        "built_for_torch": "1.0",
        "built_for_cuda": "",
        "torch": "2.0",
        "torch_cuda": "",
    }
    listeners = [{"address": "127.0.0.1", "port": 51080, "uid": 0}]
    fleet = unmanaged(
        tooling() | {"extensions": built}, {"mii": [WORKER]}, listeners=listeners, build_locks=lock_at("/c/t/op/lock")
    )
    fleet.results["h", "w", "generate"] = {"error": "silent"}
    found = repairs(fleet, "h")
    assert (found.steps, len(found.left)) == (["remove the stale lock /c/t/op/lock"], 2)


def test_a_worker_that_is_busy_or_on_a_sick_gpu_is_not_restarted():
    fleet = FakeFleet({"one": workers({})}, driver=driver([0, 0]))
    fleet.results["one", "w0", "generate"] = {"error": "silent", "busy": True}
    assert repairs(fleet).steps == []
    fleet.results["one", "w0", "generate"] = {"error": "silent"}
    fleet.snapshots["one"].driver.gpus[1].ecc_errors = 1
    assert repairs(fleet).steps == ["restart w0"]
    fleet.snapshots["one"].driver.gpus[0].ecc_errors = 1
    assert (repairs(fleet).steps, {finding.check for finding in repairs(fleet).left}) == ([], {"gpu.health"})
