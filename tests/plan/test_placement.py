import pytest

from gpufleet.plan.refusals import refusals
from gpufleet.snapshot.hardware import GpuProcess
from tests.fakes import TORCHSERVE, FakeFleet, bare, driver, flag, plan_of, sized, workers

THIRTEEN_B = sized(13_015_864_320, cached_values=2 * 40 * 5120)


def gpus(plan):
    return [[gpu.index for gpu in service.gpus] for service in plan.services[1:]]


def mixed(*kinds):
    found = driver([0] * len(kinds))
    for gpu, changes in zip(found.gpus, kinds, strict=True):
        vars(gpu).update(changes)
    return found


def test_named_gpus_come_first_and_busy_ones_are_passed_over():
    plan = plan_of(workers({"gpu_count": 2}, {"gpus": [f"GPU-{1:036}"]}), driver=driver([39000, 0, 0, 0]))
    assert gpus(plan) == [[2, 3], [1]]
    assert plan.services[1].process.env["CUDA_VISIBLE_DEVICES"] == f"GPU-{2:036},GPU-{3:036}"
    assert flag(plan.services[1], "--num-gpus") == "2"


def test_a_gpu_is_shared_only_if_both_services_say_so():
    assert gpus(plan_of(workers({"share_gpus": True}, {"share_gpus": True}), driver=driver())) == [[0], [0]]
    (problem,) = plan_of(workers({"gpus": [0], "share_gpus": True}, {"gpus": [0]}), driver=driver()).problems
    assert "also given to w0" in problem.message


@pytest.mark.parametrize(("wanted", "gpu"), [({"gpus": [5]}, {}), ({"gpu_count": 2}, {}), ({}, {"mig": True})])
def test_gpus_that_are_not_to_be_had_are_refused_with_a_table(wanted, gpu):
    (problem,) = plan_of(workers(wanted), driver=driver(**gpu)).problems
    assert "GPU 0: A100, 0 of 40960 MiB used" in problem.message


@pytest.mark.parametrize(
    ("gpu", "row"),
    [
        ({"error": "GPU is lost"}, "GPU 0: GPU is lost"),
        ({"mig": True}, "in MIG mode"),
        ({"ecc_errors": 2}, "2 uncorrected ECC errors"),
        ({"used_mib": 9000}, "9000 of 40960 MiB used"),
        ({"processes": [GpuProcess(pid=5, name="train", user="ada", mib=300)]}, "held by train (pid 5 of ada)"),
    ],
)
def test_a_gpu_that_is_unhealthy_or_in_use_is_not_picked(gpu, row):
    assert gpus(plan_of(workers({}), driver=mixed(gpu, {}))) == [[1]]
    assert row in plan_of(workers({"gpu_count": 2}), driver=mixed(gpu, {})).problems[0].message


def test_picked_gpus_are_of_one_kind_that_the_model_fits():
    small = {"name": "T4", "total_mib": 15360, "capability": (7, 5)}
    assert gpus(plan_of(workers({"gpu_count": 2}), driver=mixed(small, {}, {}))) == [[1, 2]]
    assert gpus(plan_of(workers({}), driver=mixed(small, {}), models=THIRTEEN_B)) == [[1]]
    assert gpus(plan_of(workers({}, {"gpu_count": 2}), driver=mixed({}, {}, small))) == [[2], [0, 1]]


def test_gpus_are_remembered_by_uuid():
    fleet = FakeFleet({"h": workers({})}, driver=driver([39000, 0, 0]))
    found = fleet.snapshots["h"].driver
    found.gpus = [gpu.model_copy(update={"index": index}) for index, gpu in enumerate(found.gpus[1:])]
    (gpu,) = fleet.plan()["h"].services[1].gpus
    assert (gpu.index, gpu.uuid) == (0, f"GPU-{1:036}")


@pytest.mark.parametrize("seen", ["by pid", "in a container", "not at all"])
def test_a_redeploy_is_not_misled_by_the_services_own_memory(seen):
    fleet = FakeFleet({"h": workers({"gpu_count": 2})}, driver=driver([0] * 4, total_mib=24576), models=THIRTEEN_B)
    for gpu in fleet.snapshots["h"].driver.gpus[:2] if seen != "by pid" else ():
        gpu.processes = [GpuProcess(pid=90001, mib=15000)] if seen == "in a container" else None
    assert (refusals(fleet.changes("h")), fleet.changes("h").release_is_due) == ([], False)
    assert "has room for 24.0 GiB" in fleet.said("gpu.memory")


def test_the_gpus_of_a_service_that_leaves_are_free_unless_a_stranger_came():
    fleet = FakeFleet({"h": workers({})}, driver=driver([0, 0]))
    fleet.hosts["h"]["fastchat_workers"][0]["name"] = "renamed"
    assert gpus(fleet.plan()["h"]) == [[0]]
    fleet.snapshots["h"].driver.gpus[0].processes.append(GpuProcess(pid=5, lineage=[5], mib=500))
    assert gpus(fleet.plan()["h"]) == [[1]]


def test_a_named_gpu_that_others_use_is_noted():
    plan = plan_of({"torchserve": [TORCHSERVE | {"gpus": [0]}]}, driver=driver([30000]))
    assert plan.problems == []
    assert [note.check for note in plan.notes] == ["gpu.memory", "gpu.ids"]


def test_13b_needs_two_3090s_and_gets_a_limit_that_leaves_room_for_its_cache():
    rtx = {"driver": driver([0, 0], total_mib=24576), "models": THIRTEEN_B}
    (problem,) = plan_of(workers({}), **rtx).problems
    assert problem.check == "gpu.memory"
    assert "needs about 28.4 GiB on GPU 0 (weights 24.2 GiB, KV cache 3.1 GiB for 4096 tokens" in problem.message
    assert (
        flag(plan_of(workers({"gpu_count": 2}), **rtx).services[1], "--max-gpu-memory") == f"{24576 - 1600 - 1024}MiB"
    )


@pytest.mark.parametrize(
    ("worker", "size", "fits"),
    [
        ({}, {}, True),
        ({}, {"stored": 27 * 10**9}, True),
        ({"args": ["--dtype", "float32"]}, {}, False),
        ({"args": ["--dtype=float32", "--load-8bit"]}, {}, True),
        ({"cache_tokens": 32768}, {}, False),
        ({}, {"context": 131072}, True),
        ({}, {"packed": 20 * 10**9}, False),
    ],
)
def test_weights_count_at_the_dtype_that_they_are_loaded_in(worker, size, fits):
    assert (not plan_of(workers(worker), driver=driver(total_mib=24576), models=sized(**size)).problems) == fits


def test_what_others_and_sharers_hold_is_not_room():
    assert plan_of(workers({"gpus": [0]}), driver=driver([30000]), models=sized()).problems
    shared = {"share_gpus": True}
    assert not plan_of(workers(shared, shared), driver=driver(), models=sized()).problems
    assert plan_of(workers(shared, shared, shared), driver=driver(), models=sized()).problems


def test_an_estimate_can_be_overruled():
    plan = plan_of(workers({}) | {"ignore_checks": ["gpu.memory"]}, driver=driver(total_mib=8192), models=sized())
    assert plan.release
    own = plan_of(workers({"args": ["--max-gpu-memory=9GiB"]}), driver=driver(), models=sized()).services[1]
    assert [word for word in own.process.command if "memory" in word] == ["--max-gpu-memory=9GiB"]


def test_a_size_that_cannot_be_learnt_is_unknown_and_learning_it_later_restarts_nothing():
    plan = plan_of(workers({}), driver=driver())
    assert (plan.problems, "--max-gpu-memory" in plan.services[1].process.command) == ([], False)
    assert "whether w0 fits is unknown" in plan.notes[0].message
    fleet = FakeFleet({"h": workers({})}, driver=driver())
    fleet.snapshots["h"].models = bare(models=sized()).models
    assert not fleet.changes("h").release_is_due


def test_a_limit_stays_while_others_come_and_go():
    fleet = FakeFleet({"h": workers({})}, driver=driver(), models=sized())
    fleet.snapshots["h"].driver.gpus[0].used_mib += 5000
    assert not fleet.changes("h").release_is_due
    fleet.hosts["h"]["fastchat_workers"][0]["cache_tokens"] = 8192
    assert flag(fleet.plan()["h"].services[1], "--max-gpu-memory") == f"{40960 - 5000 - 4096 - 1024}MiB"


def test_a_desktop_does_not_hold_a_gpu():
    desktop = {"used_mib": 700, "processes": [GpuProcess(pid=5, name="gnome-remote-de", mib=260)]}
    assert gpus(plan_of(workers({}), driver=mixed(desktop))) == [[0]]


def test_a_worker_from_a_release_without_limits_is_not_restarted_for_one():
    fleet = FakeFleet({"h": workers({})}, driver=driver())
    snapshot = fleet.snapshots["h"]
    snapshot.remembered("w0").memory_limit, snapshot.models = None, bare(models=sized()).models
    assert not fleet.changes("h").starts
    fleet.hosts["h"]["fastchat_workers"][0]["model"] = "org/large"
    snapshot.models["org/large@main"] = bare(models=sized(70 * 10**9)).models["org/model@main"]
    snapshot.models["org/large@main"].replace = True
    assert [problem.check for problem in refusals(fleet.changes("h"))] == ["gpu.memory", "host.disk"]


def test_placement_judges_health_as_the_check_does():
    found = mixed({"pci": "00000000:07:00.0"}, {"ecc_errors": 1}, {"unread": {"ecc_errors": "no result"}}, {})
    xids = [{"pci": "0000:07:00", "number": 119}]
    assert gpus(plan_of(workers({}), driver=found, xids=xids)) == [[3]]
    assert gpus(plan_of(workers({}) | {"thresholds": {"ecc_errors": 5}}, driver=found, xids=xids)) == [[1]]
