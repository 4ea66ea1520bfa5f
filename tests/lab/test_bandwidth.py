"""network.bandwidth over gloo, on six lab hosts of which `tc` slows one."""

import json
from contextlib import contextmanager

import pytest

from tests.lab.hosts import lab
from tests.lab.operator import Operator
from tests.support import having

pytestmark = [pytest.mark.lab, pytest.mark.stack]

TBF = "tbf rate 40mbit burst 64kb latency 200ms"
CHECK = "network.bandwidth"
BRIEF = ("--minutes", "0.05")
IGNORED = ["stack.packages", "extensions.abi", "extensions.build", "network.collective"]


@pytest.fixture(scope="module")
def site(tmp_path_factory, store):
    """The hosts see this machine's disk, and so the store's torch."""
    store.give_stack()
    (python,) = store.prefix.glob("stacks/cu130-*/bin/python")
    site = Operator(tmp_path_factory.mktemp("bandwidth"))
    with lab(6, init="sshd") as hosts:
        site.hosts = {f"n{number}": host for number, host in enumerate(hosts, 1)}
        # All share two cores with other tests, so only what is planted may count as slow.
        site.entry = {"device": "cpu", "ignore_checks": IGNORED, "thresholds": {"slow_tcp_share": 0.85}}
        entry = site.entry | {"managed": False, "python": str(python)}
        site.workspace.write({name: host.ssh_data() | entry for name, host in site.hosts.items()})
        yield site


@contextmanager
def slowed(host, towards=None):
    if towards:
        host.sh("tc qdisc add dev eth0 root handle 1: htb")
        host.sh(f"tc class add dev eth0 parent 1: classid 1:3 htb rate 1gbit && tc qdisc add dev eth0 parent 1:3 {TBF}")
        host.sh(f"tc filter add dev eth0 parent 1: protocol ip u32 match ip dst {towards.address} flowid 1:3")
    else:
        host.sh(f"tc qdisc add dev eth0 root {TBF}")
    try:
        yield
    finally:
        host.sh("tc qdisc del dev eth0 root")


def findings(site, *arguments):
    return site.workspace.json("burn-in", "--only", CHECK, *BRIEF, *arguments, status=1, timeout=900)["findings"]


def test_the_slow_one_of_six_hosts_is_found_in_three_rounds(site):
    with slowed(site.hosts["n4"]):
        found = findings(site)
    assert having("fail", found) == {("n4", CHECK)}, found
    assert len(having("pass", found)) == 5
    (slow,) = (one for one in found if one["status"] == "fail")
    assert "6 hosts took 3 rounds) is slow: all_reduce_across is 0.00" in slow["message"]
    assert 0.002 < slow["measurements"][0]["value"] < 0.006  # 40 Mbit/s are 0.005 GB/s


@pytest.mark.slow
def test_a_slow_link_between_two_fast_hosts_is_found(site):
    with slowed(site.hosts["n2"], towards=site.hosts["n5"]):
        found = findings(site)
    (slow,) = (one for one in found if one["status"] == "fail")
    assert slow["message"].startswith("the link between n2 and n5 is slow: 0.00")


def test_an_onboarding_is_tried_with_an_accepted_idle_peer(site, store, tmp_path):
    hosts, own = {name: site.hosts[name] for name in ("n1", "n2")}, Operator(tmp_path)
    store.give_stack(*hosts.values())
    own.workspace.write({name: host.ssh_data() | site.entry for name, host in hosts.items()})
    own.invoke("onboard", "n1", *BRIEF)
    assert "no idle host with the same GPUs and torch" in (tmp_path / "acceptance/n1.html").read_text()
    assert "all-reduce between hosts, round 1: n1 with n2" in own.invoke("onboard", "n2", *BRIEF).text
    (rate,) = json.loads((tmp_path / "acceptance/n2.json").read_text())["rates"]
    assert (rate["name"], rate["references"]) == ("all_reduce_across", [])
    with slowed(hosts["n2"]):
        said = own.invoke("onboard", "n2", *BRIEF, status=1).stdout
    assert "n2, n1 or their link (gloo, with n1; 2 hosts took 1 round) is slow" in said
    assert "below its last acceptance" in said
