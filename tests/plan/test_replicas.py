"""fleet_replicas: where replicas go, and that they stay there."""

import getpass
import random

import pytest

from gpufleet.agent.core.layout import Layout
from gpufleet.agent.probe.model_files import inspect_model
from gpufleet.fleet.fleet import InventoryError
from gpufleet.plan.batches import Schedule
from gpufleet.plan.replicas import spread_replicas
from gpufleet.report.plan import plan_text
from gpufleet.snapshot.hardware import GpuProcess
from gpufleet.snapshot.records import Acceptance
from tests.fakes import driver, flag, fleet_of, sized
from tests.lab.gguf_models import decoder, hollow
from tests.plan.replicated import CHAT, Replicated
from tests.support import ROOT


@pytest.mark.parametrize(
    ("count", "where"),
    [(1, "a:chat"), (3, "a:chat b:chat c:chat"), (5, "a:chat a:chat-2 b:chat b:chat-2 c:chat")],
)
def test_they_spread_over_hosts_first_and_a_second_deploy_changes_nothing(count, where):
    fleet = Replicated(fleet_replicas=count)
    assert fleet.where() == where
    assert (fleet.deploy().where(), fleet.steps(), fleet.faults()) == (where, {}, [])
    assert f"of {count} replica" in fleet.said("service.replicas")


def test_a_hosts_replicas_have_their_own_gpus_and_ports_and_the_same_names():
    first, second = Replicated("a", cards=4, fleet_replicas=2, gpu_count=2).plan()["a"].services
    assert [[gpu.index for gpu in one.gpus] for one in (first, second)] == [[0, 1], [2, 3]]
    assert flag(first, "--port") != flag(second, "--port")
    assert first.spec.served_names(True) == second.spec.served_names(True) == ["chat", "model"]


def test_the_readmes_inventory_is_planned_as_it_says():
    groups = {}
    exec((ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0], groups)
    qwen = sized(32_762_123_264, family="qwen3", heads=64, kv_heads=8, context=40960, cached_values=2 * 64 * 8 * 128)
    fleet, (names, data) = Replicated("", edge=True), groups["nodes"]
    fleet.hosts["edge"] = groups["edge"][0][1]
    for name in names:
        fleet.add(name, driver([0] * 4, total_mib=81920), models={"Qwen/Qwen3-32B@main": qwen["org/model@main"]})
        fleet.hosts[name] = data
    assert fleet.where() == "gpu-01:chat gpu-01:chat-2 gpu-02:chat gpu-03:chat"
    assert len(fleet.plan()["edge"].services[0].upstreams) == 4
    assert not any(map(fleet.refusal, fleet.hosts))


def test_a_host_with_none_gets_no_stack_and_no_model():
    fleet = Replicated(fleet_replicas=1)
    fleet.snapshots["b"].models["org/model@main"].replace = True
    assert fleet.shown("b")["stacks"] == []
    assert fleet.steps()["b"] == ["record where the replicas of chat are", "write a new release, and restart nothing"]


def test_they_go_only_where_the_model_fits_and_plan_says_why():
    fleet = Replicated("", fleet_replicas=2)
    fleet.add("small", driver([0], total_mib=8192))
    fleet.add("busy", driver([39000]))
    fleet.add("old", driver([0], version="470.57.02"))
    fleet.add("full", driver([0]), disks=[{"path": "/opt/gpufleet", "free": 10**9, "device": 1}] * 2)
    fleet.add("refused", driver([0]), acceptance=Acceptance(state="refused"))
    for name in ("good", "fine", "spare"):
        fleet.add(name, driver([0]))
    assert fleet.where() == "good:chat fine:chat"
    text = "\n".join(line.plain for line in plan_text({name: fleet.shown(name) for name in fleet.hosts}))
    for reason in (
        "chat needs about 1",
        "no free, healthy GPU",
        "470.57.02",
        "is free",
        "onboarding",
        "enough on other",
    ):
        assert any(line.startswith("  chat: none of 2 replicas (") and reason in line for line in text.splitlines())
    assert not any(fleet.refusal(name) for name in fleet.hosts if name != "refused")


def test_a_model_that_one_host_has_is_sized_for_all():
    fleet = Replicated("", fleet_replicas=1)
    fleet.add("small", driver([0], total_mib=8192), models={"org/model@main": {"fault": "absent", "replace": True}})
    fleet.add("big", driver([0]))
    assert fleet.where() == "big:chat"


def test_on_cpus_they_must_fit_the_memory(tmp_path):
    model = str(hollow(tmp_path / "8b.gguf", "llama", *decoder(), kind="Q8_0"))
    state = inspect_model(Layout("/nowhere", getpass.getuser()), model, "main", False, gguf=True)
    fleet = Replicated("", kind="llamacpp", model=model, fleet_replicas=3)
    for name, total in (("a", 15 * 10**9), ("b", 25 * 10**9)):
        fleet.add(name, driver([]), models={model: state})
        fleet.hosts[name]["device"], fleet.snapshots[name].resources.memory.total = "cpu", total
    assert fleet.where() == "a:chat b:chat b:chat-2"


def test_too_little_room_is_refused_everywhere_with_a_table_and_is_one_failure():
    fleet = Replicated(cards=1, fleet_replicas=3).deploy()
    fleet.add("d", driver([0], total_mib=8192))
    fleet.entry["fleet_replicas"] = 5
    assert fleet.refusal("d") == fleet.refusal("b", ["b"])
    lines = fleet.refusal("a").splitlines()
    assert lines[:3] == [
        "there is room for 3 of the 5 replicas of chat",
        "  HOSTS    REPLICAS  WHY NO MORE",
        "  a, b, c  1         there is no free, healthy GPU",
    ]
    assert lines[3].startswith("  d        0         chat needs about")
    assert fleet.faults() == [("a", "service.replicas")]
    assert fleet.faults(limit=["c"]) == [("c", "service.replicas")]
    for name in "abcd":
        fleet.hosts[name]["ignore_checks"] = ["service.replicas"]
    assert fleet.refusal("a") == ""
    assert "room for 3 of the 5" in fleet.shown("a")["notes"][0]["message"]


@pytest.mark.parametrize("key", [{"port": 9000}, {"gpus": [0]}])
def test_a_fixed_port_or_gpu_allows_one_a_host(key):
    assert f"with {next(iter(key))}, a host has only one" in Replicated("ab", fleet_replicas=3, **key).refusal("a")


def test_nothing_moves_for_a_new_host_or_another_order():
    fleet = Replicated("bc", fleet_replicas=3).deploy()
    fleet.add("a", driver([0] * 8))
    fleet.hosts = dict(reversed(fleet.hosts.items()))
    assert fleet.where() == "c:chat b:chat b:chat-2"
    fleet.entry["fleet_replicas"] = 4
    fleet.deploy().entry["fleet_replicas"] = 3
    assert fleet.where() == "a:chat c:chat b:chat"
    assert "remove chat-2: it is a replica too many here" in fleet.steps()["b"]


@pytest.mark.parametrize("seed", range(5))
def test_hosts_deployed_one_by_one_in_any_order_end_as_the_whole_plan_said(seed):
    chance, fleet = random.Random(seed), Replicated("", fleet_replicas=4)
    for name in "abcde":
        fleet.add(name, driver([0] * chance.choice([2, 3, 4])))
    for name in "cde":
        fleet.hosts[name]["serve"] = [fleet.entry, CHAT | {"name": "big", "gpu_count": 2, "fleet_replicas": 2}]
    whole = fleet.where()
    for name in chance.sample("abcde", 5):
        assert fleet.shown(name, [name]) == fleet.shown(name)
        assert fleet.deploy([name]).where() == whole
    assert fleet.steps() == {}


@pytest.mark.parametrize("silent", ["a", "c"])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_silent_host_moves_nothing_and_is_the_only_one_blamed(silent, count):
    fleet = Replicated(fleet_replicas=count).deploy()
    before = fleet.where()
    del fleet.snapshots[silent]
    assert (fleet.where(), fleet.steps(), fleet.faults()) == (before, {}, [(silent, "host.reachable")])


def test_more_replicas_go_to_hosts_that_answer_and_fewer_keep_those():
    fleet = Replicated("abcd", fleet_replicas=2).deploy()
    away = {name: fleet.snapshots.pop(name) for name in "ac"}
    fleet.entry["fleet_replicas"] = 3
    assert fleet.deploy().where() == "a:chat b:chat d:chat"
    fleet.entry["fleet_replicas"] = 2
    assert fleet.deploy().where() == "b:chat d:chat"
    fleet.snapshots |= away
    assert fleet.where() == "b:chat d:chat"


def test_a_fault_of_its_host_moves_no_replica_but_outgrowing_the_host_does():
    fleet = Replicated("", fleet_replicas=1)
    fleet.add("a", driver([0]))
    fleet.add("b", driver([0, 0], total_mib=81920))
    fleet.deploy()
    gpu = fleet.snapshots["a"].driver.gpus[0]
    gpu.error = "it has fallen off the bus"
    assert fleet.where() == "a:chat"
    gpu.error, gpu.used_mib, gpu.processes = None, 39000, [GpuProcess(pid=5, mib=39000, lineage=[5], name="train")]
    fleet.stop("a", "chat")
    assert fleet.where() == "a:chat"
    gpu.used_mib, gpu.processes = 0, []
    for name in "ab":
        fleet.snapshots[name].models["org/model@main"].size.parameters = 30 * 10**9
    assert fleet.where() == "b:chat"


def order(fleet, names):
    schedule, batches = Schedule(fleet.plan(), list(names)), []
    for _, batch in schedule.batches(list(names)):
        schedule.record(batch, [])
        batches.append("+".join(batch))
    return batches


def test_maintenance_brings_a_replica_up_elsewhere_and_its_end_moves_nothing():
    fleet = Replicated(fleet_replicas=2).deploy()
    fleet.hosts["a"]["maintenance"] = True
    assert (fleet.where(), fleet.plan()["a"].successors) == ("b:chat c:chat", {"c"})
    fleet.deploy().hosts["a"]["maintenance"] = False
    assert (fleet.where(), list(fleet.steps())) == ("b:chat c:chat", ["a"])


def test_a_host_loses_its_replica_last_and_not_under_a_limit_that_leaves_its_successor_out():
    fleet = Replicated("", fleet_replicas=1)
    fleet.add("a", driver([0]))
    fleet.add("b", driver([0, 0]))
    fleet.deploy().entry["gpu_count"] = 2
    assert order(fleet, "ab") == ["b", "a"]
    assert "--limit a,b" in fleet.refusal("a", ["a"])
    assert fleet.deploy(["b"]).refusal("a", ["a"]) == ""


@pytest.mark.parametrize("serve", [[], [CHAT | {"name": "talk", "fleet_replicas": 1, "gpu_count": 2}]])
def test_a_host_whose_entry_is_taken_away_or_renamed_waits_for_the_successor_too(serve):
    fleet = Replicated("a", cards=1, fleet_replicas=1).deploy()
    fleet.add("b", driver([0, 0]))
    fleet.hosts["a"]["serve"], fleet.hosts["b"]["serve"] = serve, serve or [fleet.entry]
    assert order(fleet, "ab") == ["b", "a"]


def test_the_last_replica_is_not_left_to_a_silent_host():
    fleet = Replicated("abc", fleet_replicas=1).deploy()
    fleet.hosts["a"]["maintenance"] = True
    del fleet.deploy().snapshots["b"]
    assert (fleet.where(), fleet.plan()["a"].successors) == ("b:chat", {"b"})


def test_an_entry_that_gets_the_key_while_a_host_is_silent_stays_as_it_is():
    fleet = Replicated().deploy()
    fleet.entry["fleet_replicas"] = 3
    del fleet.snapshots["c"]
    assert fleet.where() == "a:chat b:chat c:chat"


def test_no_waiver_lets_a_change_that_does_not_fit_remove_the_replicas():
    fleet = Replicated(fleet_replicas=3).deploy()
    fleet.entry["gpu_count"] = 4
    for data in fleet.hosts.values():
        data["ignore_checks"] = ["service.replicas"]
    assert "room for 0 of the 3" in fleet.refusal("a") and "ignore_checks" not in fleet.refusal("a")


@pytest.mark.parametrize("change", [{"fleet_replicas": 1}, {"gpu_count": 4}])
def test_status_and_logs_see_the_replicas_that_the_next_deploy_would_remove(change):
    fleet = Replicated("ab", fleet_replicas=3).deploy()
    fleet.entry |= change
    (spread,) = spread_replicas(fleet_of(fleet.hosts), fleet.snapshots, as_running=True).values()
    assert spread.names_on == {"a": ["chat", "chat-2"], "b": ["chat"]}


def test_a_replica_that_moves_keeps_its_commit():
    fleet = Replicated("", fleet_replicas=1)
    fleet.add("a", driver([0]))
    fleet.deploy().entry["gpu_count"] = 2
    fleet.add("b", driver([0, 0]), models={"org/model@main": sized()["org/model@main"] | {"replace": True}})
    assert [pin.commit for pin in fleet.plan()["b"].services[0].pins.values()] == ["a" * 40]


def test_an_onboarding_has_a_stack_to_try_the_gpus_with_and_is_not_refused_for_a_shortage():
    fleet = Replicated("a", cards=1, fleet_replicas=1).deploy()
    fleet.add("new", driver([0]), acceptance=Acceptance(state="pending"), lease={"ours": True})
    assert (fleet.where(), fleet.plan()["new"].torch_stack.lock.kinds) == ("a:chat", ["vllm"])
    fleet.entry["fleet_replicas"] = 3
    assert (fleet.where(), fleet.plan()["new"].shortages) == ("a:chat new:chat", [])


@pytest.mark.parametrize(
    ("other", "said"),
    [
        (
            {"serve": [CHAT | {"fleet_replicas": 3}]},
            r"b: serve\[0\].fleet_replicas: chat has another fleet_replicas on a",
        ),
        ({"serve": [CHAT | {"fleet_replicas": 0}]}, r"b: serve\[0\].fleet_replicas"),
        ({"serve": [CHAT | {"fleet_replicas": 2}, CHAT | {"name": "chat-2"}]}, "the name of a further replica of chat"),
        ({"serve": [CHAT | {"fleet_replicas": 2}], "managed": False}, "places nothing on an unmanaged host"),
    ],
)
def test_mistakes(other, said):
    with pytest.raises(InventoryError, match=said):
        fleet_of({"a": {"serve": [CHAT | {"fleet_replicas": 2}]}, "b": other})
