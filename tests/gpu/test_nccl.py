"""The trials of network.collective and network.bandwidth, over the real NCCL, on as few as one GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gpufleet.agent.trials import collective
from tests.support import free_ports

SECONDS = 60


@pytest.mark.seconds(80)
def test_the_gpus_of_this_host_sum_rightly(machine, note):
    machine.torch()
    name = machine.gpu().name
    uuids = [gpu.uuid for gpu in machine.gpus() if gpu.name == name]
    ranks = collective.within_host(machine.runtime, uuids, SECONDS + collective.EXIT_SECONDS)["ranks"]
    note("NCCL within the host", f"{len(ranks)} x {name}")
    assert [(rank["stage"], rank["fault"]) for rank in ranks] == [("sum", None)] * len(uuids)


@pytest.mark.seconds(90)
def test_two_hosts_sum_rightly_and_tell_their_transport(machine, note, pytestconfig):
    """NCCL refuses two ranks on one GPU only within a host, which it knows by NCCL_HOSTID. These meet on loopback."""
    machine.torch()
    gpu, (port,) = machine.gpu(), free_ports(1)
    if gpu.exclusive:
        pytest.skip("the GPU's compute mode admits one process")
    env = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1", "NCCL_MNNVL_ENABLE": "0"}

    def join(rank):
        own, leader = env | {"NCCL_HOSTID": f"host-{rank}"}, ("127.0.0.1", port)
        return collective.timed_pair(machine.runtime, [gpu.uuid], leader, not rank, own, 16 << 20, 0.05, SECONDS + 10)

    pool = ThreadPoolExecutor()  # not in a `with`, which would wait beyond the deadline
    results = list(pool.map(join, (0, 1)))
    note("two ranks on loopback", results[0])
    assert [(rank["stage"], rank["fault"]) for one in results for rank in one["ranks"]] == [("sum", None)] * 2
    assert results[0]["ranks"][0]["rate"] > 0
    # gloo, which stands in for NCCL there, writes no such log.
    assert [one["transport"] for one in results] == [None if pytestconfig.getoption("--on-cpus") else "Socket"] * 2
