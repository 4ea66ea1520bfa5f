import pytest

from tests.fakes import FakeFleet, driver, sized, workers

STUCK = {"stage": "join", "fault": "timed out"}


@pytest.fixture
def fleet():
    return FakeFleet({name: {} for name in "abcd"}, driver=driver())


def test_the_sum_is_right(fleet):
    assert fleet.said("network.collective", deep=True).count("pass: an all-reduce of 4 hosts over NCCL") == 4


@pytest.mark.parametrize(
    ("results", "culprit", "words"),
    [
        ({"b": {"unreached": [2]}, "c": {"unreached": [1]}}, "c", "the link between c and b is broken"),
        ({"d": {"unreached": [0]}}, "a", "the link between a and d is broken"),
        ({name: {"unreached": [1]} for name in "acd"}, "b", "the link between b and a, c, d is broken"),
        ({"c": {"stage": "start", "fault": "out of memory"}}, "c", "did not get as far as joining: out of memory"),
        ({name: {"stage": "reduce"} for name in "abc"}, "d", "it is stuck at the join"),
        ({"b": {"error": "Cannot assign requested address"}}, "b", "Cannot assign"),
        ({"a": {"stage": "sum", "fault": None}, "b": {"unreached": [0]}}, "b", "it is stuck at the join"),
        ({}, "a", "every host is stuck at the join, though TCP gets through"),
    ],
)
def test_the_host_that_holds_it_up_is_the_one_failure(fleet, results, culprit, words):
    fleet.results = {(name, "all-reduce"): STUCK | results.get(name, {}) for name in fleet.hosts}
    assert words in fleet.only_fault("fail", culprit, "network.collective", deep=True)


def test_a_wrong_sum(fleet):
    fleet.results["b", "all-reduce"] = {"fault": "3 sums are wrong"}
    assert "3 sums are wrong" in fleet.only_fault("fail", "b", "network.collective", deep=True)


def test_only_identical_hosts_that_answer_join():
    fleet = FakeFleet(
        {"a": {}, "b": {}, "old": {"stack": "cu128"}, "ctl": {"device": "cpu"}, "dead": {}}, driver=driver()
    )
    del fleet.snapshots["dead"]
    fleet.only_fault("fail", "dead", "host.reachable", deep=True)
    assert {trial.with_hosts for (_, label), trial in fleet.trials.items() if label == "all-reduce"} == {("a", "b")}


WELL = {"stage": "sum", "fault": None, "stuck": False}
WAITS = {"stage": "reduce", "fault": "no result within 170 s", "stuck": True}
WITHIN = ("h", "all-reduce within A100")


def test_like_gpus_of_a_host_join_and_a_display_gpu_does_not():
    gpus = driver([0, 0, 0, 0])
    gpus.gpus[1].name = "Quadro T400"
    fleet = FakeFleet({"h": {}}, driver=gpus)
    assert "pass: an all-reduce of GPU 0,2,3 over NCCL gave the right sum" in fleet.said(
        "network.collective", deep=True
    )
    assert fleet.trials[WITHIN].arguments["uuids"] == [gpus.gpus[index].uuid for index in (0, 2, 3)]


def test_a_full_gpu_is_left_out_visibly():
    said = FakeFleet({"h": {}}, driver=driver([0, 40000, 0])).said("network.collective", deep=True)
    assert "pass: an all-reduce of GPU 0,2 over" in said
    said = FakeFleet({"h": {}}, driver=driver([0, 40000])).said("network.collective", deep=True)
    assert "unknown: no two of GPU 0,1 have room for a rank" in said


@pytest.mark.parametrize(
    ("result", "words"),
    [
        ({"ranks": [WAITS] * 3}, "GPU 0,1,2, at the reduce: no result within 170 s"),
        ({"ranks": [WAITS, WAITS | {"stage": "start"}, WAITS]}, "GPU 1, at the start: no result"),
        (
            {"ranks": [WAITS | {"stage": "join"}, WAITS, WAITS | {"fault": "Bus error", "stuck": False}]},
            "GPU 2, at the reduce: Bus error",
        ),
        ({"ranks": [WELL, WELL | {"fault": "3 sums are wrong"}, WELL]}, "GPU 1, at the sum: 3 sums are wrong"),
        ({"error": "not finished after 180 s"}, "over NCCL fails: not finished after 180 s"),
    ],
)
def test_the_gpu_that_holds_it_up_is_named(result, words):
    fleet = FakeFleet({"h": {}}, driver=driver([0, 0, 0]))
    fleet.results[WITHIN] = result
    assert words in fleet.only_fault("fail", "h", "network.collective", deep=True)


def test_bad_copies_are_the_one_cause():
    fleet = FakeFleet({"h": workers({"gpu_count": 2})}, driver=driver([0, 0]), models=sized())
    fleet.results = {WITHIN: {"ranks": [WAITS] * 2}, ("h", "copies w0"): {"error": "not finished after 180 s"}}
    fleet.only_fault("fail", "h", "gpu.p2p", deep=True, only="gpu.p2p,network")
