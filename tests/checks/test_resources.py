"""host.*, Fabric Manager, the number of GPUs, and groups."""

import pytest

from gpufleet.plan.refusals import refusals
from gpufleet.snapshot.hardware import Driver, FabricManager, Gpu, Limits, Space
from tests.fakes import FakeFleet, driver, sized, tooling, unmanaged, workers


@pytest.fixture
def fleet():
    return FakeFleet({"h": workers({"gpus": [1]}, {})}, driver=driver([0, 0, 0]), models=sized())


@pytest.mark.parametrize(("available", "status"), [(10**8, "fail"), (10**9, "warn")])
def test_memory(fleet, available, status):
    fleet.snapshots["h"].resources.memory.available = available
    fleet.only_fault(status, "h", "host.memory")
    fleet.hosts["h"]["thresholds"] = {"memory_fail_gb": 0, "memory_warn_gb": 0.1}
    assert fleet.said("host.memory").startswith("pass")


def test_too_little_memory_explains_a_worker_that_is_killed_while_loading():
    fleet = FakeFleet({"h": workers({}) | {"device": "cpu"}}, models=sized())
    fleet.snapshots["h"].resources.memory.available = 8 * 10**9
    fleet.stop("h", "w0", state="restarting", exits=["status=9/KILL"] * 3)
    assert "yet to load have 13.5 GB" in fleet.only_fault("fail", "h", "host.memory")


@pytest.mark.parametrize(("gpus", "status"), [(2, "fail"), (1, "warn")])
def test_dockers_default_shared_memory(gpus, status):
    fleet = FakeFleet({"h": {}}, driver=driver([0] * gpus))
    fleet.snapshots["h"].resources.shm = Space(total=64 << 20, available=64 << 20)
    fleet.only_fault(status, "h", "host.shm")


@pytest.mark.parametrize(
    ("limits", "status"),
    [
        (Limits(files=256), "fail"),
        (Limits(files=1024, files_open=1000), "warn"),
        (Limits(processes=512), "warn"),
        (Limits(locked_memory=8 << 20), "warn"),
        (None, "unknown"),
    ],
)
def test_a_services_limits(fleet, limits, status):
    fleet.snapshots["h"].resources.infiniband = True
    fleet.snapshots["h"].listeners[1].limits = limits
    assert "w0" in fleet.only_fault(status, "h", "host.limits")


def test_an_address_that_is_not_the_hosts():
    addresses = {"192.0.2.77": {"error": "192.0.2.77 is not an address of the host"}}
    unmanaged(tooling(), {"address": "192.0.2.77"}, addresses=addresses).only_fault("warn", "h", "host.address")


@pytest.mark.parametrize(
    ("running", "version", "words"),
    [
        (False, None, "not installed"),
        (False, "580.95.05", "not running"),
        (False, "580.65.06", "is 580.65.06, but the driver is 580.95.05"),
    ],
)
def test_fabric_manager(fleet, running, version, words):
    fleet.snapshots["h"].nvidia.fabric_manager = FabricManager(running=running, version=version)
    assert words in fleet.only_fault("fail", "h", "driver.fabric-manager")


def test_a_gpu_on_the_bus_that_the_driver_does_not_list(fleet):
    fleet.snapshots["h"].nvidia.gpus_on_bus = list("abcd")
    assert "3 GPUs, but the PCI bus has 4" in fleet.only_fault("fail", "h", "gpu.count")


@pytest.mark.parametrize("index", [0, 1, 2])
def test_a_lost_gpu_is_one_failure_whoever_had_it(fleet, index):
    fleet.snapshots["h"].driver.gpus[index] = Gpu(index=index, error="GPU is lost")
    fleet.only_fault("fail", "h", "gpu.health")


def test_a_gpu_that_has_gone_since_the_deploy(fleet):
    del fleet.snapshots["h"].driver.gpus[1:]
    assert "it was deployed with 3" in fleet.only_fault("fail", "h", "gpu.count")


@pytest.mark.parametrize("whole_driver", [False, True])
def test_a_hung_driver_stops_a_deploy_and_is_no_known_fault(fleet, whole_driver):
    snapshot = fleet.snapshots["h"]
    snapshot.driver.gpus[0] = Gpu(index=0, error="no result", unmeasured=True)
    if whole_driver:
        snapshot.driver, snapshot.errors = Driver(error="no answer", fault="silent"), {"driver": "no result"}
    findings = fleet.findings()
    assert {finding.status for finding in findings} == {"pass", "skip", "unknown"}
    assert {"stack.packages", "fastchat.generate"} <= {one.check for one in findings if one.status == "pass"}
    assert refusals(fleet.changes("h"))


def test_where_all_differ_none_passes_for_the_usual():
    fleet = FakeFleet({"a": {}, "b": {}, "c": {}}, driver=driver())
    fleet.groups = {"old": list("abc")}
    for name, model in zip("bc", ("A30", "A40"), strict=True):
        fleet.snapshots[name].driver = driver(name=model)
    said = "warn: the hosts of the group old differ in their GPUs: 1 x A100, 1 x A30, 1 x A40"
    assert fleet.said("group.uniform").splitlines() == [said] * 3


def test_the_odd_one_out_of_a_group_is_named():
    fleet = FakeFleet({"a": {"stack": "cu128"}, "b": {}, "c": {}, "alone": {"stack": "cu128"}}, driver=driver([0, 0]))
    fleet.groups = {"nodes": ["a", "b", "c"], "other": ["alone"]}
    assert "the host has stack cu128, but 2 hosts of the group nodes have cu130" in fleet.only_fault(
        "warn", "a", "group.uniform"
    )
    fleet.snapshots["c"].driver = driver([0, 0], "580.65.06", name="A30")
    said = fleet.said("group.uniform", limit=["c"])
    assert said.startswith("warn: the host has driver 580.65.06, but 2 hosts of the group nodes have 580.95.05; ")
    assert said.endswith("the host has GPUs 2 x A30, but 2 hosts of the group nodes have 2 x A100")
