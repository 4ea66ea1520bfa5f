"""network.bandwidth: its rounds and its verdicts, on networks that are a function."""

from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.agent.scripts.all_reduce import transport_in
from gpufleet.fleet.thresholds import Thresholds
from gpufleet.snapshot.platform import RdmaPort
from gpufleet.validation.load import network
from gpufleet.validation.load.outcome import HostLoad, Pair
from gpufleet.validation.load.pairing import Standing, rounds
from tests.burns import Burned

CHECK = "network.bandwidth"


def tried(hosts, rate_of, transport="IB"):
    pairs = []
    for number, links in enumerate(rounds(hosts, pairs, Thresholds()), 1):
        busy = [name for link in links for name in link]
        assert len(busy) == len(set(busy))
        for link in links:
            rate, own = rate_of(link, number), {"transports": dict.fromkeys(link, transport)}
            pairs.append(Pair(hosts=link, round=number, rate=rate, fault=None if rate else "no result", **own))
    return pairs


@given(
    st.integers(3, 40).flatmap(
        lambda n: st.tuples(st.just(n), st.sets(st.integers(0, n - 1), min_size=1, max_size=n // 3))
    )
)
def test_up_to_a_third_of_slow_hosts_are_found_in_a_few_rounds(case):
    count, slow = case
    pairs = tried([str(n) for n in range(count)], lambda link, _: 20 if slow & set(map(int, link)) else 45)
    standing = Standing(pairs, Thresholds())
    assert (set(map(int, standing.slow_hosts)), standing.slow_links) == (slow, [])
    assert pairs[-1].round <= (4 if len(slow) == 1 else 8)


def test_five_hundred_hosts_take_three_rounds():
    pairs = tried([str(n) for n in range(500)], lambda link, _: 20 if "77" in link else 45)
    assert (Standing(pairs, Thresholds()).slow_hosts, pairs[-1].round) == (["77"], 3)


def judged(rate_of, hosts="abcdef", transport="IB", ports=2):
    fleet = Burned(hosts, count=2, rdma=[RdmaPort(device=f"mlx5_{n}", gbps=200) for n in range(ports)])
    pairs = tried(list(hosts), rate_of, transport)
    for load in fleet.loads.values():
        load.gpus, load.pairs, load.no_pairs = None, pairs, None
    return fleet


@pytest.mark.parametrize("slow", list(combinations("abcdef", 2)))
def test_any_slow_link_among_six_is_one_failure(slow):
    (said,) = judged(lambda link, _: 20 if set(link) == set(slow) else 45).faults(CHECK)
    assert f"fail {CHECK}: the link between {slow[0]} and {slow[1]} is slow: 20 GB/s, 56% below" in said


def test_a_healthy_host_says_its_transport_and_one_bad_moment_is_no_fault():
    fleet = judged(lambda link, number: 20 if "c" in link and number < 3 else 45)
    assert fleet.faults(CHECK) == []
    assert "pass: the sums are right: NCCL over IB, with " in fleet.said(CHECK)


@pytest.mark.parametrize(("rate", "status"), [(42, "warn"), (30, "fail")])
def test_a_slow_host_has_its_cause(rate, status):
    fleet = judged(lambda link, _: rate if "d" in link else 45)
    fleet.snapshots["d"].rdma = [RdmaPort(device="mlx5_0", gbps=200), RdmaPort(device="mlx5_1", gbps=100)]
    (said,) = fleet.faults(CHECK)
    assert said.startswith(f"d {status} {CHECK}: d (NCCL over IB, with c, e, a; 6 hosts took 3 rounds) is slow")
    assert said.endswith("likely cause: mlx5_1 runs at 100 of 200 Gb/s")


@pytest.mark.parametrize(("hosts", "blamed"), [("ab", "a"), ("abcdef", "b")])
def test_a_host_that_cannot_join_is_one_failure(hosts, blamed):
    (said,) = judged(lambda link, _: 0 if "b" in link else 45, hosts).faults(CHECK)
    assert said.startswith(f"{blamed} fail {CHECK}: no all-reduce with")


def test_a_wrong_sum_is_not_made_up_for_by_a_second_try():
    fleet = judged(lambda link, number: 45 if set(link) != {"a", "b"} or number > 1 else 0)
    fleet.loads["a"].pairs[0].is_corrupt = True
    assert fleet.faults(CHECK) == [f"a fail {CHECK}: the link between a and b fails: no result"]


def test_a_host_that_is_a_little_slow_does_not_excuse_a_link_that_fails():
    fleet = judged(lambda link, _: 0 if set(link) == {"a", "b"} else 42 if "a" in link else 45)
    assert f"a fail {CHECK}: the link between a and b fails: no result" in fleet.faults(CHECK)


@pytest.mark.parametrize(
    ("result", "peers", "expected"),
    [
        ({"ranks": [], "error": "no answer"}, "c", ["pass", "pass"]),
        ({"ranks": [], "error": "no answer"}, "", ["pass", "pass", "fail"]),
        ({"ranks": [], "taken": "a GPU is in use"}, "", ["pass", "pass", "unknown"]),
    ],
)
def test_a_silent_peer_and_a_host_that_was_taken_meanwhile_drop_out(monkeypatch, result, peers, expected):
    def one_round(links, *_):
        rank = {"stage": "sum", "fault": None, "stuck": False, "rate": 45}
        return {name: result if name == "c" else {"ranks": [rank]} for link in links for name in link}

    monkeypatch.setattr(network, "_round", one_round)
    fleet = Burned("abc", count=2)
    fleet.loads = {name: HostLoad(minutes=1) for name in "abc" if name not in peers}
    network.load_network([("", host) for host in fleet.plan().values()], {}, fleet.loads, 30)
    assert [one.status for one in fleet.findings(only=CHECK)] == expected


def test_tcp_fails_only_beside_infiniband_and_has_a_wider_margin():
    assert judged(lambda link, _: 2 if "d" in link else 3, transport="Socket", ports=0).faults(CHECK) == []
    assert judged(lambda *_: 3, "ab", "Socket").faults(CHECK) == [
        f"{name} fail {CHECK}: NCCL fell back to TCP, though mlx5_0 is up on InfiniBand" for name in "ab"
    ]


def test_an_interface_that_is_full_is_the_cause_over_tcp():
    fleet = judged(lambda link, _: 0.11 if "d" in link else 1.1, transport="Socket", ports=0)
    fleet.snapshots["d"].interfaces = {fleet.snapshots["d"].ssh_address: "eno1"}
    fleet.loads["d"].machine["gbps"] = {"eno1": 1}
    assert fleet.faults(CHECK)[0].endswith("likely cause: its interface eno1 runs at 1 Gb/s")


def test_two_hosts_are_held_against_their_links():
    said = judged(lambda *_: 12, "ab").faults(CHECK)[0]
    assert "a, b or their link" in said
    assert "below the floor (65% of 45 in Azure's node health checks, for links of 400 Gb/s)" in said


@pytest.mark.parametrize(
    ("lines", "transport", "gpudirect"),
    [
        (["Using network IB", "Channel 00/0 : 7[7] -> 8[0] [send] via NET/IB/3(2)/GDRDMA"], "IB", True),
        (["Channel 01/0 : 15[7] -> 0[0] [receive] via NET/IBext_v8/0/Shared"], "IBext_v8", False),
        (["Channel 00/0 : 1[0] -> 0[0] [send] via NET/AWS Libfabric/1/GDRDMA(PCI)"], "AWS Libfabric", True),
        (["NET/IB : No device found.", "Using network Socket"], "Socket", None),
        (["Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM"], None, None),
    ],
)
def test_the_transport_is_read_from_nccls_log(lines, transport, gpudirect):
    """The lines follow the formats in NCCL's init.cc and transport/net.cc."""
    log = "".join(f"gpu-01:71:83 [0] NCCL INFO {line}\n" for line in lines)
    assert transport_in(log) == {"transport": transport, "gpudirect": gpudirect}
