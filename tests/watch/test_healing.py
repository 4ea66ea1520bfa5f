"""What healing does, and each thing that holds it back."""

from itertools import pairwise

import pytest

from gpufleet.agent.core.common import HostError
from gpufleet.snapshot.hardware import Driver, Gpu, Xid
from gpufleet.snapshot.records import Lease
from gpufleet.watch.healing import Decision
from gpufleet.watch.outcome import outcome
from gpufleet.watch.rounds import Memory
from tests.fakes import WORKER, FakeFleet, driver, seen_route, sized
from tests.watch.fleets import Watched

LAST = "chat stays in traffic: no other replica of its model is known to work"


def wedge(fleet, *names):
    fleet.results |= {(name, "chat", "answers"): {"error": "no answer within 5 s"} for name in names}


def test_a_replica_goes_out_and_returns_with_one_alert_each(fleet):
    fleet.spoil("a")
    (text,) = fleet.round(heal=True)
    assert (text.splitlines()[-1], fleet.out()) == ("healing on a: taking chat out of traffic", "a")
    assert fleet.decision.withdrawals[0].covering == ["b"]
    assert (fleet.round(heal=True), fleet.decision.steps) == ([], [])
    fleet.spoil("a", errors=0)
    (text,) = fleet.round(heal=True)
    assert (text.splitlines()[-1], fleet.out()) == ("healing on a: putting chat back", "")
    assert fleet.round(heal=True) == []


def test_a_fault_of_a_gpu_that_no_replica_has_moves_nothing(fleet):
    fleet.spoil("a", gpu=1)
    fleet.round(heal=True)
    assert (fleet.decision.steps, fleet.notes("a")) == ([], "")


@pytest.mark.parametrize(
    ("change", "out"),
    [
        (lambda host: host.driver.gpus.__setitem__(0, Gpu(index=0, error="GPU is lost")), "a"),
        (lambda host: setattr(host, "driver", Driver(error="a GPU is lost", fault="lost")), "a"),
        (lambda host: setattr(host.driver.gpus[0], "recovery", "reset"), "a"),
        (lambda host: host.driver.gpus.__setitem__(0, Gpu(index=0, error="no result", unmeasured=True)), ""),
        (lambda host: setattr(host, "driver", Driver(error="version mismatch", fault="mismatch")), ""),
        (lambda host: setattr(host.driver.gpus[0], "throttle_bits", 0x40), ""),
    ],
)
def test_only_a_certain_fault_takes_it_out(fleet, change, out):
    change(fleet.snapshots["a"])
    fleet.round(heal=True)
    assert fleet.out() == out


def test_an_ignored_check_heals_nothing(fleet):
    fleet.hosts["a"]["ignore_checks"] = ["gpu.health"]
    fleet.spoil("a")
    assert (fleet.round(heal=True), fleet.out()) == ([], "")


def _unrouted(fleet):
    routes = [
        seen_route(one, state="down" if one.host == "b" else "up") for one in fleet.plan()["edge"].services[0].upstreams
    ]
    fleet.results["edge", "gateway", "routes"] = {"replicas": routes}


@pytest.mark.parametrize(
    "other",
    [
        lambda fleet: fleet.spoil("b"),
        lambda fleet: fleet.stop("b", "chat"),
        lambda fleet: fleet.snapshots.pop("b"),
        lambda fleet: fleet.hosts["b"].update(maintenance=True),
        lambda fleet: fleet.results.update({("b", "chat", "generate"): {"text": "!!!!!!!!"}}),
        _unrouted,
        lambda fleet: fleet.hosts["b"].update(ignore_checks=["vllm.generate", "model.embeddings"]),
        lambda fleet: setattr(fleet.snapshots["b"].driver.gpus[0], "unread", {"ecc_errors": "no result"}),
        lambda fleet: fleet.results.update({("edge", "gateway", "routes"): {"error": "no answer"}}),
        lambda fleet: setattr(fleet.snapshots["b"].services["chat"], "pools", ["what it was deployed with"]),
    ],
)
def test_the_last_working_replica_stays(tmp_path, other):
    fleet = Watched(tmp_path, "ab")
    fleet.spoil("a")
    other(fleet)
    fleet.round(heal=True)
    assert (fleet.out(), fleet.notes("a")) == ("", LAST)


def test_an_edit_that_is_not_deployed_stops_no_healing(fleet):
    fleet.entry["env"] = {"NOTE": "new"}
    fleet.spoil("a")
    fleet.round(heal=True)
    assert fleet.out() == "a"


def test_a_step_needs_a_second_look_and_the_leases(fleet):
    fleet.spoil("a")
    fleet.found(Memory())
    first = fleet.decision
    assert (first.within(first, "ab").steps, first.within(first, "a").steps) == ([("a", "take out")], [])
    fleet.spoil("a", errors=0)
    wedge(fleet, "a")
    fleet.found(Memory())
    assert (fleet.decision.steps, fleet.decision.within(first, "ab").steps) == ([("a", "repair")], [])


@pytest.mark.parametrize(
    ("refusal", "alerts"),
    [
        ("another deploy is changing /opt/gpufleet: ada@ctl", []),
        ("Read-only file system", ["HEALING FAILED watch.heal on b"]),
    ],
)
def test_a_lease_that_is_refused_changes_nothing_and_only_a_fault_is_told_and_waited_out(fleet, refusal, alerts):
    fleet.spoil("a")
    with fleet.watcher() as watcher:
        watcher.take(fleet.found(watcher.memory), fleet.now)
        healed = outcome(fleet.decision, Decision(), {"b": HostError(refusal)})
        assert [one["text"].splitlines()[0] for one in watcher.take_healed(healed, fleet.now)] == alerts
    fleet.round(heal=True)
    assert fleet.out() == ("" if alerts else "a")


def test_restarts_count_against_the_cap(tmp_path):
    fleet = Watched(tmp_path, "abcdefg")
    fleet.max_out = "2"
    wedge(fleet, *"abc")
    fleet.round(heal=True)
    assert (list(fleet.decision.repairs), fleet.notes("c")) == (["a", "b"], "no repair: other hosts restart first")


def test_a_replica_outside_the_limit_covers_for_none(fleet):
    fleet.spoil("a")
    fleet.round(heal=True, limit=["a"])
    assert fleet.notes("a") == LAST


def test_the_cap_counts_all_that_are_out_also_when_they_fall_silent(tmp_path):
    fleet = Watched(tmp_path, "abcdefg")
    fleet.max_out = "25%"
    fleet.spoil("a")
    fleet.round(heal=True)
    del fleet.snapshots["a"]
    fleet.spoil("b", "c")
    fleet.round(heal=True)
    assert (fleet.out(), fleet.notes("c")) == (
        "b",
        "chat stays in traffic: 3 hosts would be out, and --max-out allows 2",
    )


def test_a_host_that_keeps_failing_waits_longer_each_time(fleet):
    waits = []
    for _ in range(4):
        fleet.spoil("a")
        fleet.round(heal=True)
        assert fleet.out() == "a"
        fleet.spoil("a", errors=0)
        while fleet.round(heal=True) is not None and fleet.out():
            assert "so it waits until" in fleet.notes("a")
            fleet.now += 240
        waits.append(fleet.now)
    gaps = [later - earlier for earlier, later in pairwise(waits)]
    assert [gap // 600 for gap in gaps] == [1, 2, 4]


@pytest.mark.parametrize(
    "doubt",
    [
        lambda host: setattr(host, "driver", Driver(error="version mismatch", fault="mismatch")),
        lambda host: setattr(host.driver.gpus[0], "unread", {"ecc_errors": "no result"}),
        lambda host: host.errors.update(xids="not permitted"),
        lambda host: host.xids.append(Xid(pci="", number=79)),
        lambda host: setattr(host.models["org/model@main"], "fault", "a file is missing"),
    ],
)
def test_it_returns_only_when_its_checks_pass(fleet, doubt):
    fleet.withdraw("a", "GPU 0: Xid 79")
    doubt(fleet.snapshots["a"])
    fleet.round(heal=True)
    assert fleet.out() == "a"


def test_what_a_person_has_stopped_is_neither_taken_nor_started(fleet):
    fleet.stop("a", "chat")
    for errors in (2, 0):
        fleet.spoil("a", errors=errors)
        fleet.round(heal=True)
        assert fleet.decision.steps == []


@pytest.mark.parametrize("deployed", ["a", "c"])
def test_it_yields_to_a_deploy_of_the_host_or_of_another_replica(fleet, deployed):
    fleet.spoil("a")
    fleet.snapshots[deployed].lease = Lease(holder="ada@ctl")
    fleet.round(heal=True)
    assert (fleet.out(), fleet.notes("a")) == ("", f"chat stays in traffic: ada@ctl is changing {deployed}")
    fleet.snapshots[deployed].lease = Lease()
    assert (fleet.round(heal=True), fleet.out()) == ([], "a")


def test_nothing_is_done_while_most_hosts_seem_down(tmp_path):
    fleet = Watched(tmp_path, "abcdefgh")
    fleet.spoil("a")
    wedge(fleet, "c", "d")
    for name in "efg":
        del fleet.snapshots[name]
    fleet.round(heal=True)
    assert (fleet.decision.steps, fleet.notes("c")) == ([], "no repair: 5 of 9 hosts seem down")


def test_a_wedged_replica_is_restarted_and_not_again_at_once(fleet):
    wedge(fleet, "a")
    fleet.round(heal=True)
    assert fleet.decision.repairs["a"].restarts == ["chat"]
    fleet.round(heal=True)
    assert (fleet.decision.steps, fleet.notes("a")[:39]) == ([], "no repair: that was done 1 time lately,")


def test_edited_files_are_restored_one_host_at_a_time_and_never_under_the_last_replica(fleet):
    for name in "ab":
        fleet.snapshots[name].services["chat"].definition += "edited"
    fleet.round(heal=True)
    assert (list(fleet.decision.repairs), fleet.notes("b")) == (
        ["a"],
        "its files are not restored: another host is restored first",
    )
    for name in "ac":
        fleet.hosts[name]["maintenance"] = True
    fleet.round(heal=True)
    assert (fleet.decision.steps, "no other host is known to serve" in fleet.notes("b")) == ([], True)


def test_a_replica_that_spans_hosts_goes_and_returns_whole(tmp_path):
    fleet = Watched(tmp_path, "abcd", span_hosts=2)
    for host in fleet.hosts.values():
        host["ignore_checks"] = ["host.firewall"]
    fleet.spoil("b")
    assert (fleet.heads(heal=True), fleet.out()) == (["FAIL gpu.health on b"], "ab")
    assert [one.host for one in fleet.decision.withdrawals[0].members] == ["a", "b"]
    assert (fleet.round(heal=True), fleet.steps()) == ([], {})
    fleet.spoil("b", errors=0)
    assert (fleet.heads(heal=True), fleet.out()) == (["CLEARED gpu.health on b"], "")


def test_a_deploy_leaves_it_out_until_its_gpu_is_well_or_it_gets_another(fleet):
    fleet.spoil("a")
    fleet.withdraw("a")
    assert fleet.steps() == {}
    assert fleet.shown("a")["notes"][-1]["message"] == "chat stays out of traffic: GPU 0: 2 uncorrected ECC errors"
    assert fleet.faults() == [("a", "gpu.health")]
    fleet.hosts["a"]["serve"] = [fleet.entry | {"gpus": [1]}]
    assert fleet.steps() == {"a": ["start chat: its settings have changed"]}
    fleet.hosts["a"]["serve"] = [fleet.entry | {"name": "renamed", "gpus": [0]}]
    assert "renamed would start where a replica was taken out: GPU 0" in fleet.refusal("a")
    fleet.hosts["a"]["serve"] = [fleet.entry]
    fleet.spoil("a", errors=0)
    assert fleet.steps() == {"a": ["start chat: it was taken out of service"]}
    assert "its GPUs are well again\ninvoke restart" in fleet.only_fault("fail", "a", "service.running")


def test_fastchats_workers_are_healed_too(tmp_path):
    fleet = Watched(tmp_path, "")
    hosts = {"ctl": {"device": "cpu", "fastchat_controller": {}, "fastchat_api": {}}}
    hosts |= {name: {"fastchat_workers": [WORKER]} for name in "ab"}
    FakeFleet.__init__(
        fleet, {name: one | {"peer_firewall": True} for name, one in hosts.items()}, driver=driver(), models=sized()
    )
    fleet.spoil("a")
    assert (fleet.heads(heal=True), fleet.out()) == (["FAIL gpu.health on a"], "a")
    assert fleet.round(heal=True) == []
