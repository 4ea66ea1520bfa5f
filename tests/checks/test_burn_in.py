"""Judging a burn-in of GPUs, and choosing them for it."""

import re
from itertools import combinations

import pytest

from gpufleet.agent.burn_in.stages import covering
from gpufleet.plan.occupancy import Occupancy
from gpufleet.snapshot.hardware import GpuProcess, Xid
from gpufleet.snapshot.platform import PciDevice
from gpufleet.validation.load import floors
from gpufleet.validation.load.idle import why_not_joined, why_not_loaded
from gpufleet.validation.load.outcome import TESTS, Load, Omission
from tests.burns import H100, Burned
from tests.fakes import FakeFleet, driver, sized, unmanaged, workers
from tests.lab.gpus import MACHINES
from tests.support import ROOT

GEFORCE = {"name": "NVIDIA GeForce RTX 4090", "total_mib": 24564, "capability": (8, 9)}


def the_fault(fleet):
    (said,) = fleet.faults()
    return said


def test_a_healthy_host_passes_with_every_number():
    findings = Burned().findings(only=",".join(TESTS))
    assert [(one.check, one.status, len(one.measurements)) for one in findings] == [
        *(("gpu.speed", "pass", 48), ("gpu.bandwidth", "pass", 24 + 56 + 1)),
        *(("gpu.memtest", "pass", 8), ("gpu.burn", "pass", 8)),
    ]


@pytest.mark.parametrize("count", [2, 8])
@pytest.mark.parametrize(("share", "status"), [(0.96, None), (0.94, "warn"), (0.91, "warn"), (0.89, "fail")])
def test_a_gpu_is_held_against_its_siblings(count, share, status):
    (fleet := Burned(count=count)).slow("matmul_bf16", share, 1)
    expected = f"a {status} gpu.speed: GPU 1 is slow: matmul_bf16 is {730 * share:.0f} TFLOPS, {1 - share:.0%} below "
    expected += "the median of its like in the host, 730\nno cause shows in what was read"
    assert fleet.faults() == [expected] * bool(status)


@pytest.mark.parametrize("measured_now", [True, False])
def test_a_host_that_is_slow_throughout_is_held_against_the_fleet(measured_now):
    fleet = Burned("abc", count=2)
    for name in () if measured_now else "bc":
        fleet.accept(name)
        del fleet.loads[name]
    fleet.slow("memory_copy", 0.85, 0, 1)
    found = [said for said in fleet.faults() if " fail " in said]
    assert [said[:27] for said in found] == ["a fail gpu.bandwidth: GPU 0", "a fail gpu.bandwidth: GPU 1"]
    assert "15% below the median of its like on 2 other hosts, 2,900" in found[0]


def test_one_slow_host_does_not_lower_the_bar_and_other_gpus_are_no_peers():
    fleet = Burned("ab", count=1)
    fleet.slow("matmul_fp16", 0.5, 0)
    assert the_fault(fleet).startswith("a fail gpu.speed")
    fleet.gpu(0, "b").name = "NVIDIA H200"
    assert fleet.faults() == []


def test_a_lone_gpu_has_its_number_and_then_its_last_acceptance():
    fleet = Burned(count=1, gpu=GEFORCE)
    assert fleet.said("gpu.burn").endswith("matmul_sustained 650 TFLOPS\nnothing to compare with")
    fleet.accept()
    fleet.slow("matmul_sustained", 0.8, 0)
    assert (
        "a fail gpu.burn: GPU 0 is slow: matmul_sustained is 520 TFLOPS, 20% below its last acceptance, 650"
        in the_fault(fleet)
    )
    fleet.snapshots["a"].driver.version = "590.48.01"
    assert re.match("a warn .* its last acceptance with torch 2.14.1, driver 580.95.05", the_fault(fleet))


def test_a_floor_names_its_source_and_is_not_for_simulated_gpus():
    (fleet := Burned(count=1)).slow("matmul_bf16", 0.33, 0)
    assert "fail gpu.speed" in the_fault(fleet)
    assert "below the floor (65% of 730 in gpu-fryer's README), 474" in the_fault(fleet)
    fleet.part("alone", 0)["device"] = "cpu"
    assert fleet.faults() == []
    assert fleet.said("gpu.speed").endswith("simulated GPUs, so these are no rates of hardware")


def test_floors_meet_real_names_and_are_in_the_manual():
    names = {name for text in MACHINES.values() for name in re.findall(r"(?m)^gpu (.*)", text)}
    has = {name for name in names if floors.published("memory_copy", (driver(name=name).gpus[0],), None)}
    assert {name for name in names - has if not re.search("GeForce|RTX|Quadro", name)} == set()
    manual = (ROOT / "docs/burn-in.md").read_text()
    rates = [rate for _, own in [*floors.BY_NAME.values(), *floors.ON_SWITCHES.values()] for rate in own.values()]
    assert [rate for rate in [*rates, *floors.HOST_COPIES.values()] if not re.search(rf"\b{rate}\b", manual)] == []


def far_from_memory(fleet):
    fleet.snapshots["a"].platform.numa_nodes = {"0": True, "1": False}
    fleet.gpu(3).pci, fleet.snapshots["a"].pci = "00000000:9B:00.0", {"0000:9b:00.0": PciDevice(numa_node=1)}


@pytest.mark.parametrize(
    ("rate", "spoil", "cause"),
    [
        ("matmul_fp8", lambda f: setattr(f.gpu(3), "power_limits", (400, 700)), "is lowered to 400 of 700 W"),
        (
            "matmul_sustained",
            lambda f: f.part("sensors", 3).update(slowdowns={"together": 0x24}),
            "heat slowed GPU 3, at up to 62 °C",
        ),
        (
            "matmul_sustained",
            lambda f: [one.update(mhz=1200) for one in f.part("sensors", 3)["samples"]],
            "ran at 1200 MHz, and its siblings at 1980",
        ),
        ("host_to_device", lambda f: f.part("sensors", 3).update(lanes=8), "GPU 3 had 8 of 16 PCIe lanes under load"),
        (
            "device_to_host",
            lambda f: f.part("sensors", 3).update(generation=(3, 3)),
            "GPU 3 had PCIe generation 3 of 5 under load",
        ),
        ("host_to_device", far_from_memory, "the NUMA node 1 of GPU 3 has no memory"),
    ],
)
def test_a_slow_rate_has_its_cause(rate, spoil, cause):
    (fleet := Burned()).slow(rate, 0.5, 3)
    spoil(fleet)
    (said,) = (one for one in fleet.faults() if " fail " in one)
    assert re.search(f"GPU 3 is slow: {rate} .*\nlikely cause: .*{cause}$", said), said


def test_slow_pairs_are_one_finding_of_the_gpu_that_they_share():
    fleet = Burned()
    fleet.gpu(5).nvlinks = [True] * 12 + [False] * 6
    for pair in fleet.loads["a"].gpus["pairs"]["pairs"]:
        pair["rate"] = 250 if 5 in (pair["source"], pair["target"]) else 370
    assert re.match(
        "a fail gpu.bandwidth: GPU 5 is slow: peer_copy .*\nlikely cause: GPU 5 has 12 of 18 NV", the_fault(fleet)
    )


def test_pairs_are_held_only_against_those_with_the_same_way_and_acs_is_a_cause():
    fleet = Burned(count=4, gpu=H100 | {"on_nvswitch": False, "nvlinks": []})
    bus = fleet.snapshots["a"].pci = {}
    for index in range(4):
        fleet.gpu(index).pci = f"00000000:0{index}:00.0"
        above = [f"root {index // 2}", f"switch {index // 2}", f"port {index}"]
        bus[f"0000:0{index}:00.0"] = PciDevice(above=above, numa_node=index // 2)
    pairs = fleet.loads["a"].gpus["pairs"]["pairs"]
    for pair in pairs:
        pair["rate"] = 50 if pair["source"] // 2 == pair["target"] // 2 else 20
    assert fleet.faults() == []
    pairs[0]["rate"] = pairs[3]["rate"] = 20
    bus["port 0"] = PciDevice(redirects=True)
    assert re.search("GPU 0,1 is slow: .*\nlikely cause: ACS is on at port 0", the_fault(fleet))


def test_pairs_with_one_nvlink_are_not_held_against_those_with_two():
    fleet = Burned(count=4, gpu=H100 | {"name": "Tesla V100-SXM2-32GB", "on_nvswitch": False, "nvlinks": [True] * 6})
    links = fleet.loads["a"].machine["nvlinked"] = {gpu.uuid: {} for gpu in fleet.snapshots["a"].driver.gpus}
    for pair in fleet.loads["a"].gpus["pairs"]["pairs"]:
        count = 1 if pair["source"] + pair["target"] == 3 else 2
        links[fleet.gpu(pair["source"]).uuid][fleet.gpu(pair["target"]).uuid], pair["rate"] = count, 24 * count
    assert fleet.faults() == []


@pytest.mark.parametrize(
    ("slow", "virtual", "status"), [((2, 3), True, "warn"), ((3,), True, "fail"), ((2, 3), False, "fail")]
)
def test_a_virtual_machine_may_hide_that_half_of_its_gpus_are_far_away(slow, virtual, status):
    (fleet := Burned(count=4, platform={"virtual": virtual})).slow("host_to_device", 0.8, *slow)
    assert [said.split()[1] for said in fleet.faults()] == [status] * len(slow)


def test_a_desktops_narrow_slot_is_only_a_warning():
    (fleet := Burned(count=2, gpu=GEFORCE)).slow("host_to_device", 0.25, 1)
    fleet.gpu(1).pcie_lanes = (4, 16)
    assert the_fault(fleet).startswith("a warn gpu.bandwidth: GPU 1 is slow")


@pytest.mark.parametrize("count", [2, 5, 8, 10, 16])
def test_every_pair_is_in_a_process_of_at_most_eight_gpus(count):
    sets = covering(count)
    assert {pair for some in sets for pair in combinations(some, 2)} == set(combinations(range(count), 2))
    assert (max(map(len, sets)) <= 8, len(sets) == 1) == (True, count <= 8)


def reduction(fleet):
    return fleet.loads["a"].gpus["reductions"][0]


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (
            lambda f: f.part("alone", 2)["rates"]["matmul_bf16"].update(fault="NaN"),
            "fail gpu.speed: GPU 2: matmul_bf16: NaN",
        ),
        (
            lambda f: f.part("alone", 2)["rates"]["host_to_device"].update(fault="lost"),
            "fail gpu.bandwidth: GPU 2: host_to_device: lost",
        ),
        (lambda f: f.part("alone", 2)["memtest"].update(fault="1 words"), "fail gpu.memtest: GPU 2: 1 words"),
        (
            lambda f: f.part("together", 2)["rates"]["matmul_sustained"].update(fault="changed"),
            "fail gpu.burn: GPU 2: matmul_sustained: changed",
        ),
        (
            lambda f: f.loads["a"].gpus["pairs"]["pairs"][1].update(fault="lost"),
            "fail gpu.bandwidth: from GPU 0 to GPU 2, lost",
        ),
        (
            lambda f: reduction(f)["ranks"][4].update(fault="9 sums"),
            "fail gpu.bandwidth: an all-reduce of GPU 0,1,2,3,4,5,6,7 fails: GPU 4, at the sum: 9 sums",
        ),
        (
            lambda f: f.part("sensors", 2)["after"].update({"remapped rows": 1}),
            "fail gpu.burn: GPU 2 had 1 remapped rows during",
        ),
        (
            lambda f: f.part("sensors", 2)["after"].update({"PCIe replays": 90}),
            "warn gpu.burn: GPU 2 had 81 PCIe replays during",
        ),
        (
            lambda f: f.part("sensors", 2)["after"].pop("remapped rows"),
            "unknown gpu.burn: GPU 2: its remapped rows could not be read",
        ),
        (
            lambda f: f.part("sensors", 2).update(slowdowns={"together": 0x84}),
            "fail gpu.burn: GPU 2 was held back under load by the power brake",
        ),
        (
            lambda f: f.part("sensors", 2).update(slowdowns={"together": 0x20}),
            "warn gpu.burn: GPU 2 was held back under load by software thermal",
        ),
    ],
)
def test_a_wrong_result_or_a_new_error_is_one_finding(spoil, expected):
    spoil(fleet := Burned())
    assert the_fault(fleet).startswith(f"a {expected}")


def test_only_an_xid_from_the_burn_in_counts():
    fleet = Burned(xids=[Xid(pci="0000:19:00", number=13, time=5000)])
    fleet.gpu(2).pci = "00000000:19:00.0"
    fleet.loads["a"].xids = [Xid(pci="0000:19:00", number=13, time=1000)]
    assert "fail gpu.burn: GPU 2 had an error during the burn-in: Xid 13" in the_fault(fleet)
    fleet.loads["a"].xids[0].time = 4999
    assert fleet.faults() == []


def test_a_gpu_that_hangs_fails_once_and_passes_nothing():
    fleet = Burned(count=1)
    burn = fleet.loads["a"].gpus
    burn |= {"alone": {fleet.gpu(0).uuid: {"error": "not finished after 300 s"}}, "together": {}, "paired": []}
    assert [one.status for one in fleet.findings(only=",".join(TESTS))] == ["fail", "unknown", "unknown", "unknown"]


def test_what_was_left_out_never_passes():
    fleet = Burned(count=2)
    fleet.loads["a"].gpus = None
    fleet.loads["a"].left_out = {
        fleet.gpu(0).uuid: Omission(reason="it serves", is_expected=True),
        fleet.gpu(1).uuid: Omission(reason="it is in use"),
    }
    assert fleet.said("gpu.memtest") == "skip: GPU 0 not tested: it serves\nunknown: GPU 1 not tested: it is in use"
    plain = unmanaged({})
    assert plain.said("gpu.burn", deep=True) == "skip: the check runs only in `invoke burn-in`"
    plain.load = Load(0)
    assert plain.said("gpu.burn") == "skip: the burn-in was waived with --minutes 0"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"used_mib": 4, "reserved_mib": 479}, None),
        ({"used_mib": 415}, None),
        ({"used_mib": 600, "processes": [GpuProcess(pid=7, name="Xorg")], "reserved_mib": 479}, None),
        ({"used_mib": 600, "processes": None, "reserved_mib": 479}, "it is in use by something that holds 0.6 GiB"),
        ({"processes": [GpuProcess(pid=7, name="blender", draws=True)]}, "it is in use by blender (pid 7)"),
        ({"processes": [GpuProcess(pid=7, name="nvidia-cuda-mps")]}, "it is in use by nvidia-cuda-mps (pid 7)"),
        ({"used_mib": 9000, "display": True}, "it is in use by something that holds 8.8 GiB"),
        ({"mig": True}, "it is in MIG mode"),
        ({"ecc_errors": 2}, "2 uncorrected ECC errors"),
    ],
)
def test_only_a_gpu_that_nobody_uses_is_loaded(changes, reason):
    gpus = driver()
    gpus.gpus[0] = gpus.gpus[0].model_copy(update=changes)
    plan = unmanaged({}, driver=gpus).plan()["h"]
    why = why_not_loaded(gpus.gpus[0], plan, Occupancy(plan))
    assert (why and why.reason, bool(why_not_joined(plan))) == (reason, bool(reason))


@pytest.mark.parametrize(
    ("state", "reason"), [("running", "it serves"), ("restarting", "it serves"), ("stopped", None)]
)
def test_a_services_gpu_is_not_loaded_even_while_it_holds_no_memory(state, reason):
    fleet = FakeFleet({"h": workers({})}, driver=driver([0, 0]), models=sized())
    fleet.stop("h", "w0", state=state)
    fleet.snapshots["h"].driver = driver([0, 0])
    plan = fleet.plan()["h"]
    whys = [why_not_loaded(gpu, plan, Occupancy(plan)) for gpu in plan.own_gpus]
    assert [why and why.reason for why in whys] == [reason, None]
    assert why_not_joined(plan).reason == "the host serves"
