"""span_hosts: which hosts make a replica, what each runs, and that they change together."""

import json

import pytest

from gpufleet.fleet.fleet import InventoryError
from tests.fakes import driver, flag, fleet_of, sized
from tests.plan.replicated import CHAT, Replicated
from tests.plan.test_replicas import order


def spans(fleet):
    heads = [one for host in fleet.plan().values() for one in host.services if one.members[:1] == [one]]
    return ["".join(member.host for member in head.members) for head in heads]


def test_each_host_runs_its_rank_and_only_the_head_is_routed_to():
    fleet = Replicated("ab", edge=True, span_hosts=2, gpu_count=2)
    plan = fleet.plan()
    (head,), (follower,) = plan["a"].services, plan["b"].services
    for rank, member in enumerate((head, follower)):
        sizes = [flag(member, name) for name in ("--tensor-parallel-size", "--pipeline-parallel-size", "--nnodes")]
        assert (sizes, flag(member, "--node-rank")) == (["2"] * 3, str(rank))
        assert (flag(member, "--master-addr"), member.process.env["VLLM_HOST_IP"]) == (
            plan["a"].ip,
            plan[member.host].ip,
        )
        assert ("--headless" in member.process.command, member.process.env["GLOO_SOCKET_IFNAME"]) == (rank, "eth0")
    assert len({json.loads(one.process.files["span.json"])["settings"] for one in (head, follower)}) == 1
    assert json.loads(head.process.files["span.json"])["members"][1]["url"] == follower.url
    assert plan["edge"].services[0].upstreams == [head]
    assert "a follower of one of 1 replica, which spans a, b" in fleet.shown("b")["replicas"][0]["summary"]
    assert (fleet.deploy().steps(), fleet.faults()) == ({}, [])


def test_a_model_that_fits_no_host_fits_two():
    fleet = Replicated("", fleet_replicas=1)
    for name in "ab":
        fleet.add(name, driver([0]), models=sized(30 * 10**9))
    assert "room for 0 of the 1" in fleet.refusal("a")
    fleet.entry["span_hosts"] = 2
    assert (fleet.refusal("a"), spans(fleet)) == ("", ["ab"])


def test_as_many_run_as_there_are_hosts_for_each_on_hosts_that_are_alike():
    fleet = Replicated("a", span_hosts=2)
    fleet.add("b", driver([0], name="H100", capability=(9, 0)))
    fleet.add("c", driver([0]))
    fleet.add("refused", driver([0]), acceptance={"state": "refused"})
    assert (spans(fleet), fleet.refusal("a")) == (["ac"], "")
    fleet.add("d", driver([0], version="570.86.10"))
    assert "spans 2 hosts, and too few are left with vllm-cu130 and 1 x H100" in fleet.refusal("b")
    fleet.add("e", driver([0], name="H100", capability=(9, 0)))
    assert spans(fleet) == ["ac", "be"]


def test_a_change_on_one_restarts_both_and_is_refused_for_one_alone():
    fleet = Replicated("ab", span_hosts=2).deploy()
    fleet.hosts["b"]["serve"] = [fleet.entry | {"env": {"NCCL_DEBUG": "INFO"}}]
    assert [steps[0].split(":")[0] for steps in fleet.steps().values()] == ["restart chat"] * 2
    assert "chat also spans a" in fleet.refusal("b", ["b"]) and "--limit a,b" in fleet.refusal("b", ["b"])
    fleet.deploy().stop("b", "chat")
    assert fleet.steps()["a"] == ["restart chat: it spans b, where it starts anew"]


def test_the_hosts_of_a_replica_are_in_one_batch_and_never_with_all_other_replicas():
    fleet = Replicated("abcdef", span_hosts=2).deploy()
    for data in fleet.hosts.values():
        data["rollout_batch"] = "100%"
    assert order(fleet, "fedcba") == ["e+f", "c+d+a+b"]
    assert order(Replicated("abcd", span_hosts=2).deploy(), "abcd") == ["a+b", "c+d"]


def test_a_follower_that_is_away_is_blamed_and_not_its_head():
    fleet = Replicated("abc", span_hosts=2, fleet_replicas=1).deploy()
    fleet.snapshots["a"].listeners = []
    assert fleet.faults() == [("a", "service.running")]
    fleet.stop("b", "chat")
    assert fleet.faults() == [("b", "service.running")]
    del fleet.snapshots["b"]
    assert (fleet.faults(), spans(fleet)) == ([("b", "host.reachable")], ["ab"])
    assert "chat also spans b, which does not answer" in fleet.refusal("a")


@pytest.mark.parametrize(("hosts", "after"), [("abcd", ["cd"]), ("abc", ["ac"])])
def test_maintenance_of_one_moves_the_replica_to_spare_hosts_first(hosts, after):
    fleet = Replicated(hosts, span_hosts=2, fleet_replicas=1).deploy()
    fleet.hosts["b"]["maintenance"] = True
    assert spans(fleet) == after
    assert order(fleet, hosts.replace("b", "")) == {"abcd": ["c+d", "a"], "abc": ["a+c"]}[hosts]


def test_with_no_hosts_left_for_it_the_other_member_stops_too():
    fleet = Replicated("ab", span_hosts=2).deploy()
    fleet.hosts["b"]["maintenance"] = True
    assert "remove chat: it is a replica too many here" in fleet.steps()["a"]


def test_the_firewall_closes_their_ports_to_all_but_each_other():
    fleet = Replicated("abc", span_hosts=2, api_key={"env": "PATH"})
    assert "can run code" in fleet.shown("b")["notes"][-1]["message"]
    for data in fleet.hosts.values():
        data["peer_firewall"] = True
    assert "can run code" not in str(fleet.shown("b")["notes"])
    plan = fleet.plan()
    head, follower = plan["a"].firewall, plan["b"].firewall
    assert (head.ports, head.peers, head.chosen_ports) == ([29600, 29700], {"b": plan["b"].ip}, [8100, 29600, 29700])
    assert (follower.ports, follower.peers, plan["c"].firewall) == ([8100], {"a": plan["a"].ip}, None)


@pytest.mark.parametrize(
    ("entries", "said"),
    [
        ([{}], "spans 2 hosts, but is in the entries of only 1"),
        ([{}, {"gpu_count": 2}], "has another gpu_count on a"),
        ([{}, {"args": ["--enforce-eager"]}], "has another args on a"),
        ([{}, {"span_hosts": 3}], "has another span_hosts on a"),
        ([{"kind": "llamacpp"}], "span_hosts: unknown key"),
    ],
)
def test_mistakes(entries, said):
    with pytest.raises(InventoryError, match=said):
        fleet_of({name: {"serve": [CHAT | {"span_hosts": 2} | one]} for name, one in zip("ab", entries, strict=False)})
