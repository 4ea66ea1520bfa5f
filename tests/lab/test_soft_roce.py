"""A real kernel's RDMA ports, clock and SMBIOS, in a QEMU guest. The tests go on from each other."""

import json

import pytest

from tests.lab.guest import guest
from tests.lab.operator import Operator
from tests.support import eventually

pytestmark = [pytest.mark.lab, pytest.mark.slow]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with guest(tmp_path_factory.mktemp("guest"), with_driver=False) as host:
        site = Operator(tmp_path_factory.mktemp("roce"))
        site.host = host
        site.workspace.write({"h": host.ssh_data() | {"managed": False, "device": "cpu"}})
        yield site


def said(site, check):
    return site.outcomes("--only", check, "--timeout", 120)["h", check]


def switch(site, interface, state):
    site.host.sh(f"ip link set {interface} {state}")
    port = f"cat /sys/class/infiniband/rxe_{interface}/ports/1/state"
    eventually(lambda: ("ACTIVE" in site.host.sh(port)) == (state == "up"))


def test_ports_go_down_and_up_and_unused_or_management_ones_are_no_fault(site):
    assert said(site, "network.rdma") == "skip: the host has no RDMA port\n"
    uplink = site.host.sh("ls /sys/class/net | grep ^e")
    site.host.sh(f"ip route replace default dev {uplink} && modprobe rdma_rxe")
    site.host.sh("for name in ra rb spare; do ip link add name $name type dummy; done")
    for interface in (uplink, "ra", "rb", "spare"):
        site.host.sh(f"rdma link add rxe_{interface} type rxe netdev {interface}")
    for interface in ("ra", "rb"):
        switch(site, interface, "up")
    first = said(site, "network.rdma")
    assert first.startswith("pass: up: rxe_ra, rxe_rb; ")
    assert first.endswith(f"rxe_{uplink} is for management; rxe_spare is unused\n")
    switch(site, "rb", "down")
    assert "fail: rxe_rb is DOWN (Disabled), and was up at an earlier validation" in said(site, "network.rdma")
    switch(site, "rb", "up")
    assert said(site, "network.rdma").startswith("pass: up: rxe_ra, rxe_rb; no error counter has risen")
    site.host.sh("rdma link delete rxe_ra")
    assert "fail: rxe_ra is gone" in said(site, "network.rdma")


def test_a_clock_that_is_off(site):
    assert said(site, "host.clock").startswith("pass")
    site.host.sh("date -s '10 minutes ago'")
    assert "s behind the control machine's, and NTP does not keep it" in said(site, "host.clock")


def test_the_report_lists_the_machine(site):
    site.workspace.write({"h": site.host.ssh_data() | {"device": "cpu", "thresholds": {"rdma_ports": 8}}})
    site.invoke("onboard", "h", "--timeout", 120, status=1, timeout=900)
    found = json.loads((site.workspace.path / "acceptance/h.json").read_text())["machine"]
    assert found["system"]["Model"].startswith("QEMU Standard PC")
    assert [(one["Slot"], one["Size"]) for one in found["parts"]["Memory modules"]] == [("DIMM 0", "2 GiB")]
    assert [one["Name"] for one in found["parts"]["Disks"]] == ["vda"]
    assert [one["Driver"] for one in found["parts"]["Network interfaces"]] == ["virtio_net"]
