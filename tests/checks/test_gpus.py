import pytest

from gpufleet.snapshot.hardware import GpuProcess
from gpufleet.validation.load.outcome import TESTS
from tests.fakes import TORCHSERVE, WORKER, FakeFleet, driver, sized, tooling, unmanaged, workers


@pytest.fixture
def fleet():
    return FakeFleet({"h": workers({"gpus": [1, 2]})}, driver=driver([0, 0, 0]), models=sized())


def product(index):
    return "h", f"product GPU-{index:036}"


def test_a_healthy_gpu_host(fleet):
    statuses = {
        finding.check: finding.status for finding in fleet.findings(only="gpu,driver,toolkit,extensions", deep=True)
    }
    assert {statuses.pop(check) for check in ("driver.fabric-manager", *TESTS)} == {"skip"}
    assert (len(statuses), set(statuses.values())) == (20, {"pass"})
    assert fleet.said("gpu.compute") == "skip: the check runs only with --deep"


@pytest.mark.parametrize(("cuda", "version", "status"), [("12.1", "515.105.01", "fail"), ("11.8", "470.57.02", "pass")])
def test_the_driver_against_an_unmanaged_torch(cuda, version, status):
    assert unmanaged(tooling("2.1.0", cuda), driver=driver(version=version)).said("driver.version").startswith(status)


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ({"binary": [(8, 6)]}, "pass"),
        ({"binary": [(7, 5), (9, 0)]}, "fail"),
        ({"binary": [(7, 5)], "ptx": [(7, 5)]}, "warn"),
    ],
)
@pytest.mark.parametrize("part", ["torch", "fused_adam"])
def test_code_for_the_gpus(code, status, part):
    runtime = tooling()
    runtime["torch"]["code"] = code if part == "torch" else {"binary": [(8, 0)]}
    runtime["deepspeed"] = {"op_code": {"fused_adam": code}}
    said = unmanaged(runtime, driver=driver(capability=(8, 9))).said("gpu.arch")
    assert said.startswith("pass" if status == "pass" else f"{status}: {part}")


def test_a_process_on_another_gpu(fleet):
    gpus = fleet.snapshots["h"].driver.gpus
    gpus[0].processes = gpus[1].processes
    assert "w0 has GPU 1,2, but pid 101 is on GPU 0" in fleet.only_fault("fail", "h", "gpu.ids")


def test_a_service_that_the_driver_does_not_see_does_not_pass():
    fleet = FakeFleet({"h": {"torchserve": [TORCHSERVE]}}, driver=driver())
    assert fleet.said("gpu.memory").startswith("pass: ts is loaded in 14.6 GiB")
    fleet.snapshots["h"].driver.gpus[0].processes = None
    assert [fleet.said(check)[:7] for check in ("gpu.ids", "gpu.memory")] == ["unknown"] * 2


def test_an_unmanaged_service_is_traced_from_its_port():
    found = driver([0, 0])
    found.gpus[1].processes = [GpuProcess(pid=51, mib=900, lineage=[51, 50, 1])]
    listeners = [{"address": "127.0.0.1", "port": 8080, "uid": 0, "pid": 50}]
    for gpus, said in (
        ([1], "pass: ts: pid 51 is on GPU 1"),
        ([0], "fail: ts has GPU 0"),
        ([9], "fail: ts: there is no GPU 9"),
    ):
        fleet = unmanaged(tooling(), {"torchserve": [TORCHSERVE | {"gpus": gpus}]}, driver=found, listeners=listeners)
        assert fleet.said("gpu.ids").startswith(said)


def test_a_model_that_no_longer_fits(fleet):
    gpu = fleet.snapshots["h"].driver.gpus[1]
    gpu.processes.append(GpuProcess(pid=5, name="train", lineage=[5], mib=35000))
    assert "It has loaded, but may run out" in fleet.only_fault("warn", "h", "gpu.memory")
    fleet.stop("h", "w0", state="restarting", exits=["status=1"] * 3)
    assert "train (pid 5)" in fleet.only_fault("fail", "h", "gpu.memory")


def test_a_model_too_large_for_an_unmanaged_service():
    fleet = unmanaged(tooling(), {"mii": [WORKER | {"gpus": [0]}]}, models=sized(70 * 10**9))
    assert fleet.said("gpu.memory").startswith("fail: w needs about")


def test_a_gpu_that_computes_wrongly_explains_the_garbage(fleet):
    fleet.results[product(2)] = {"faults": [{"places": [0], "fault": "9 entries are wrong"}]}
    fleet.results["h", "w0", "generate"] = {"text": "!!!!!!!!"}
    assert "GPU 2: 9 entries are wrong" in fleet.only_fault("fail", "h", "gpu.compute", deep=True)


@pytest.mark.parametrize("gpu", [{"used_mib": 40000}, {"compute_mode": "exclusive", "processes": [GpuProcess(pid=5)]}])
def test_a_gpu_with_no_room_for_a_trial_is_left_alone(fleet, gpu):
    vars(fleet.snapshots["h"].driver.gpus[0]).update(gpu)
    assert "GPU 0: not tried" in fleet.only_fault("unknown", "h", "gpu.compute", deep=True)
    assert product(0) not in fleet.trials


def test_a_bad_copy_names_its_gpus(fleet):
    fleet.results["h", "copies w0"] = {"faults": [{"places": [1, 0], "fault": "7 words arrived wrong"}]}
    fleet.results["h", "w0", "generate"] = {"text": "!!!!!!!!"}
    assert "from GPU 2 to GPU 1, 7 words" in fleet.only_fault("fail", "h", "gpu.p2p", deep=True)
