"""toolkit.*, extensions.locks and extensions.build."""

import pytest

from tests.fakes import GCC, FakeFleet, driver, tooling, unmanaged

LOCK = "/home/ada/.cache/torch_extensions/py310_cu121/ragged_ops/lock"
BUILDER = [{"pid": 5, "name": "ninja"}]


def test_nvcc_11_8_with_a_cuda_12_1_torch_fails():
    fleet = unmanaged(tooling("2.1.2+cu121", "12.1", version="11.8"))
    assert "nvcc in /cuda is 11.8, but torch was built for CUDA 12.1" in fleet.only_fault(
        "fail", "h", "toolkit.version"
    )


def test_nvcc_11_0_with_a_cuda_11_1_torch_does_not():
    runtime = tooling("1.9.0+cu111", "11.1", version="11.0", nvcc_compiler=GCC | {"gcc": 9})
    runtime["deepspeed"] = {"interchangeable_cuda": ["11.0", "11.1"]}
    assert {finding.status for finding in unmanaged(runtime).findings()} == {"pass", "skip"}
    runtime["toolkit"]["version"] = "11.2"
    assert "DS_SKIP_CUDA_CHECK" in unmanaged(runtime).only_fault("warn", "h", "toolkit.version")


@pytest.mark.parametrize(
    ("toolkit", "status", "check", "words"),
    [
        ({"version": None, "error": "cannot run nvcc"}, "fail", "toolkit.files", "cannot run nvcc"),
        ({"missing": ["cuda_runtime.h"]}, "fail", "toolkit.files", "lacks cuda_runtime.h"),
        ({"missing": ["cusparse.h"]}, "warn", "toolkit.files", "lacks cusparse.h"),
        ({"compiler": None}, "fail", "toolkit.compiler", "no C++ compiler"),
        ({"compiler": GCC | {"gcc": 9}}, "fail", "toolkit.compiler", "torch 2.14.1 needs 11"),
        ({"newest_gcc": 10}, "fail", "toolkit.compiler", "accepts gcc up to 10, and finds 11"),
        ({"ninja": False}, "fail", "toolkit.compiler", "no ninja"),
        ({"python_headers": False}, "fail", "toolkit.compiler", "no Python.h"),
        ({"loaded_glibcxx": 26}, "warn", "toolkit.compiler", "GLIBCXX_3.4.29"),
    ],
)
def test_a_tool_that_is_missing_or_does_not_suit(toolkit, status, check, words):
    assert words in unmanaged(tooling(**toolkit)).only_fault(status, "h", check)


def test_without_deepspeed_a_missing_nvcc_is_only_a_warning():
    unmanaged(tooling(version=None) | {"deepspeed": None}).only_fault("warn", "h", "toolkit.files")


def judged(runtime=None, **lock):
    locks = {"locks": [{"path": LOCK, "owner": "ada", "filesystem": "ext4"} | lock]}
    if runtime:
        return unmanaged(runtime, build_locks=locks).said("extensions.locks")
    return FakeFleet({"h": {"managed": False}}, build_locks=locks).said("extensions.locks")


@pytest.mark.parametrize(
    ("evidence", "status"),
    [
        ({}, "fail"),
        ({"filesystem": "overlay", "built_by": "2.13.0"}, "fail"),
        ({"holders": BUILDER}, "pass"),
        ({"holders": BUILDER, "filesystem": "nfs4"}, "pass"),
        ({"built_by": "2.14.1+cu130"}, "pass"),
        ({"workers": BUILDER}, "unknown"),
        ({"filesystem": "nfs4"}, "unknown"),
        ({"filesystem": "fuse.juicefs"}, "unknown"),
        ({"hidden_processes": True}, "unknown"),
    ],
)
def test_a_lock_is_judged_by_evidence(evidence, status):
    assert judged(**evidence).startswith(status)
    assert LOCK in judged(**evidence)


def test_what_torch_2_14_leaves_hangs_an_older_torch_that_shares_the_cache():
    leftover = {"path": LOCK.replace("cu121", "cu130"), "built_by": "2.14.1"}
    assert judged(tooling("2.14.1"), **leftover).startswith("pass")
    assert judged(tooling("2.13.0"), **leftover).startswith("fail")
    assert judged(tooling("2.14.1")).startswith("fail")
    assert judged(tooling("2.13.0"), path="/data/shared/op/lock", built_by="2.14.1").startswith("warn")


@pytest.mark.parametrize(("stack", "status"), [("cu130", "pass"), ("cu128", "fail")])
def test_a_lock_in_a_stacks_own_cache(stack, status):
    fleet = FakeFleet({"h": {"device": "cpu", "stack": stack}})
    snapshot = fleet.snapshots["h"]
    lock = {"path": f"/var/w/torch_extensions/{snapshot.stack.id}/op/lock", "owner": "gpufleet", "filesystem": "xfs"}
    snapshot.build_locks = type(snapshot.build_locks)(locks=[lock])
    assert fleet.said("extensions.locks").startswith(status)


def test_a_cache_that_cannot_be_searched_does_not_pass():
    assert unmanaged(tooling(), build_locks={"unreadable": "/home/svc"}).said("extensions.locks").startswith("unknown")


@pytest.mark.parametrize(
    ("result", "words"),
    [
        ({"step": "build", "fault": "ld: cannot find -lcudart"}, "gpufleet cannot build and load an extension: ld"),
        ({"error": "not finished after 900 s"}, "not finished after 900 s"),
        ({"step": "op", "fault": "it is 2e-01 away"}, "fused_adam does not agree with torch"),
    ],
)
def test_a_build_that_fails(result, words):
    fleet = FakeFleet({"h": {}}, driver=driver())
    fleet.snapshots["h"].stack.extensions.ops = ["fused_adam"]
    fleet.results["h", "extension"] = result
    assert words in fleet.only_fault("fail", "h", "extensions.build", deep=True)
    assert fleet.trials["h", "extension"].arguments["architectures"] == ["8.0"]


def test_a_build_that_fails_for_a_known_cause_is_not_a_second_failure():
    fleet = unmanaged(tooling(version="12.8"))
    fleet.results["h", "extension"] = {"step": "build", "fault": "mismatch"}
    fleet.only_fault("fail", "h", "toolkit.version", deep=True)
