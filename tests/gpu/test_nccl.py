"""The trials of network.collective, over the real NCCL, on as few as one GPU."""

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
def test_two_hosts_sum_rightly(machine):
    """NCCL refuses two ranks on one GPU only within a host, which it knows by NCCL_HOSTID. These meet on loopback."""
    machine.torch()
    gpu, ports = machine.gpu(), free_ports(2)
    if gpu.exclusive:
        pytest.skip("the GPU's compute mode admits one process")
    env = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1", "NCCL_MNNVL_ENABLE": "0"}

    def join(rank):
        own, seconds = env | {"NCCL_HOSTID": f"host-{rank}"}, SECONDS + collective.SPARE_SECONDS
        return collective.all_reduce(machine.runtime, rank, ["127.0.0.1", "127.0.0.2"], ports, gpu.uuid, own, seconds)

    pool = ThreadPoolExecutor()  # not in a `with`, which would wait beyond the deadline
    assert [(result["stage"], result["fault"]) for result in pool.map(join, (0, 1))] == [("sum", None)] * 2
