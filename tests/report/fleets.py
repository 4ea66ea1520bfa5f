"""Paper fleets of any size, with a few faults. `python -m tests.report.fleets N` prints the page of one."""

import sys

from gpufleet.report.page import page
from gpufleet.snapshot.hardware import Gpu, GpuProcess
from gpufleet.snapshot.tooling import BuildLocks
from tests.fakes import WORKER, FakeFleet, driver, sized


def troubled(count):
    names = [f"gpu-{number:0{max(2, len(str(count)))}}" for number in range(1, count)]
    hosts = {"ctl-01": {"device": "cpu", "fastchat_controller": {}, "fastchat_api": {}}}
    hosts |= {name: {"fastchat_workers": [WORKER | {"name": "vicuna", "gpu_count": 2}]} for name in names}
    hosts = {name: data | {"peer_firewall": True} for name, data in hosts.items()}
    fleet = FakeFleet(hosts, driver=driver([400] * 8, name="NVIDIA A100-SXM4-40GB"), models=sized())
    fleet.groups = {"nodes": names}
    first, second = (fleet.snapshots[name] for name in names[:2])
    fleet.snapshots["ctl-01"].driver = driver([])
    for gpu in first.driver.gpus[2:5]:
        gpu.used_mib, gpu.processes = (
            39700,
            [GpuProcess(pid=4100 + gpu.index, name="python", user="ada", mib=39300, lineage=[1])],
        )
    lock = "/home/ada/.cache/torch_extensions/py310_cu121/ragged_ops/lock"
    first.build_locks = BuildLocks(locks=[{"path": lock, "owner": "ada", "filesystem": "ext4"}])
    second.driver.gpus[6] = Gpu(index=6, error="GPU is lost")
    address = f"{second.ssh_address}:21002"
    fleet.results[names[1], "vicuna", "from ctl-01"] = {
        "error": f"no connection to {address} within 5 s, as if a firewall drops it"
    }
    for name in names[40:70]:
        for gpu in fleet.snapshots[name].driver.gpus:
            gpu.persistent = False
    for name in names[100:101]:
        del fleet.snapshots[name]
    for name in names[120:121]:
        fleet.snapshots[name].driver.version = "580.65.06"
    return fleet


def page_of(fleet):
    return page(fleet.findings(), False, fleet.validation)


if __name__ == "__main__":
    print(page_of(troubled(int(sys.argv[1]))))
