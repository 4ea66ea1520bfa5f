"""The bus, the host's memory, its clock, and GPUs that differ."""

import time

import pytest

from gpufleet.agent.probe import platform
from gpufleet.snapshot.platform import Clock
from tests.fakes import driver, unmanaged
from tests.sysfs import gpu_address, switch_port

PCIE = "host.pcie"


def test_a_fatal_pcie_error_fails_at_once_and_others_count_as_they_rise(recorded):
    recorded.sysfs.errors(gpu_address(0), correctable=4000, nonfatal=2)
    recorded.sysfs.errors("0000:82:00.0", fatal=1)  # above nothing that is used
    recorded.driver.gpus[1].pcie_replays = 9
    assert recorded.look(PCIE) == ["pass: the PCIe error counters show no fault; a rise shows from the next validation"]
    recorded.sysfs.errors(gpu_address(0), correctable=4002, nonfatal=3)
    recorded.sysfs.errors(switch_port(3), correctable=90, fatal=1)
    recorded.driver.gpus[1].pcie_replays = 509
    recorded.sysfs.write("infiniband/mlx5_9/device", {"current_link_width": 8})
    assert recorded.look(PCIE) == [
        "warn: GPU 0 has had 1 uncorrected PCIe errors within 3 min",
        "fail: the bridge 0000:5b:01.0, above GPU 3, has had 1 fatal PCIe error since the boot",
        "warn: the bridge 0000:5b:01.0, above GPU 3, has had 90 corrected PCIe errors within 3 min",
        "warn: GPU 1 has had 500 PCIe replays within 3 min",
        "warn: mlx5_9 has 8 of 16 PCIe lanes",
    ]


@pytest.mark.parametrize(
    ("corrected", "uncorrected", "expected"),
    [
        (1, 0, "pass: the host's memory has had no uncorrected error, and 1 corrected"),
        (100, 0, "warn: the host's memory has had 100 corrected errors, in CPU_SrcID#0_MC#1_Chan#0_DIMM#0"),
        (0, 5, "fail: the host's memory has had 5 uncorrected errors, in CPU_SrcID#0_MC#1_Chan#0_DIMM#0"),
    ],
)
def test_host_ecc(recorded, corrected, uncorrected, expected):
    assert recorded.look("host.ecc")[0].startswith("skip")
    module = {"dimm_ce_count": corrected, "dimm_ue_count": uncorrected, "dimm_label": "CPU_SrcID#0_MC#1_Chan#0_DIMM#0"}
    recorded.sysfs.write("edac/mc0", {"ce_count": 0, "ue_count": 0})
    recorded.sysfs.write("edac/mc1", {"ce_count": corrected, "ue_count": uncorrected})
    recorded.sysfs.write("edac/mc1/dimm0", module)
    assert recorded.look("host.ecc") == [expected]


@pytest.mark.parametrize(("offset", "ahead"), [(0, 0), (3, 0), (90, 86), (-90, -65)])
def test_a_slow_connection_is_no_offset(offset, ahead):
    clock = Clock(began=1025 + offset, ended=1026 + offset)
    clock.compare(1000, 1030)
    assert clock.ahead == ahead


def test_the_probe_reads_this_machines_clock():
    asked = time.time()
    (clock := Clock(**platform.clock(time.time()))).compare(asked, time.time())
    assert clock.ahead == 0


def test_a_clock_that_is_off_is_blamed_unless_most_are(fake):
    fake.snapshots["one"].clock = Clock(began=0, ended=0, ahead=-300, synchronized=False)
    assert "at least 300 s behind the control machine's, and NTP does not" in fake.only_fault(
        "warn", "one", "host.clock"
    )
    fake.snapshots["two"].clock.ahead = -301
    assert {one.fix for one in fake.findings(only="host.clock")} == {"", "Set the control machine's clock."}


def uniform(*changes, count=8, **thresholds):
    gpus = driver([0] * count, name="NVIDIA A100-SXM4-80GB", total_mib=81920, ecc_errors=0, vbios="92.00.36.00.02")
    gpus.gpus[-1] = gpus.gpus[-1].model_copy(update=dict(*changes))
    return unmanaged({}, {"thresholds": thresholds}, driver=gpus).said("gpu.uniform")


FORTY = {"name": "NVIDIA A100-SXM4-40GB", "total_mib": 40960}


@pytest.mark.parametrize(
    ("change", "count", "expected"),
    [
        ({}, 8, "pass: 8 x NVIDIA A100-SXM4-80GB with 80 GiB"),
        (FORTY, 8, "fail: the GPUs differ: GPU 7: NVIDIA A100-SXM4-40GB with 40 GiB; GPU 0,1,2,3,4,5,6: "),
        ({"total_mib": 40960}, 4, "fail: the GPUs differ: GPU 3: NVIDIA A100-SXM4-80GB with 40 GiB"),
        (FORTY, 2, "warn: the GPUs differ"),
        ({"ecc_errors": None}, 8, "warn: like GPUs differ: GPU 7: no ECC"),
        ({"vbios": "92.00.19.00.01"}, 8, "warn: like GPUs differ: GPU 7: VBIOS 92.00.19.00.01"),
        ({"mig": True, "total_mib": 0}, 8, "pass"),
        ({"name": "Quadro P400", "total_mib": 2048}, 8, "pass: 7 x"),
    ],
)
def test_gpus_that_differ(change, count, expected):
    assert uniform(change, count=count).startswith(expected)


@pytest.mark.parametrize(
    ("name", "mib", "ordered", "status"),
    [
        ("NVIDIA H100 80GB HBM3", 81559, {"gpu_name": "h100", "gpu_memory_gb": 80}, "pass"),
        ("NVIDIA H200", 143771, {"gpu_name": "NVIDIA H200", "gpu_memory_gb": 141}, "pass"),
        ("NVIDIA L40S", 46068, {"gpu_memory_gb": 48}, "pass"),
        ("Tesla T4", 15360, {"gpu_name": "NVIDIA T4", "gpu_memory_gb": 16}, "pass"),
        ("NVIDIA L40S", 46068, {"gpu_name": "L4"}, "fail"),
        ("NVIDIA A100-PCIE-40GB", 40960, {"gpu_name": "A100 SXM4"}, "fail"),
        ("NVIDIA A100-SXM4-40GB", 40960, {"gpu_name": "A100", "gpu_memory_gb": 80}, "fail"),
    ],
)
def test_gpus_against_the_order(name, mib, ordered, status):
    assert uniform({"name": name, "total_mib": mib}, count=1, **ordered).startswith(status)
