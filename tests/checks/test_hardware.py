"""The probe and the checks together, on this machine with a simulated driver."""

import re
from collections import defaultdict

import pytest

from gpufleet.agent.probe.kernel import in_container
from tests.lab.gpus import EIGHT_A100S, build_driver, dmesg, machine, on_gpu
from tests.support import Workspace

XID = "[ 5123.4] NVRM: Xid (PCI:0000:{}:00): {}, pid=7, name=python, something happened\n"


@pytest.fixture(scope="module")
def examine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulated")
    build_driver(folder)
    (folder / "dmesg").write_text(dmesg(folder / "kernel.txt"))
    (folder / "journalctl").write_text("#!/bin/sh\n")
    for name in ("dmesg", "journalctl"):
        (folder / name).chmod(0o755)
    env = {"LD_LIBRARY_PATH": str(folder), "SIMNVML_FILE": str(folder / "gpus.txt"), "PATH": f"{folder}:/usr/bin:/bin"}
    workspace = Workspace(folder / "workspace", env)

    def findings(hardware, kernel_log="", timeout=30, **data):
        """By status, each as "check: message"."""
        (folder / "gpus.txt").write_text(hardware)
        (folder / "kernel.txt").unlink(missing_ok=True)
        if kernel_log is not None:
            (folder / "kernel.txt").write_text(kernel_log)
        workspace.write({"@local": {"managed": False} | data})
        found = defaultdict(list)
        report = workspace.json("validate", "--only", "gpu,driver,host.reachable", "--timeout", timeout, status=None)
        for one in report["findings"]:
            found[one["status"]].append(f"{one['check']}: {re.sub(r' at [-0-9]+ [:0-9]+ UTC', '', one['message'])}")
        return found

    return findings


def spoiled(*faults):
    text = EIGHT_A100S
    for index, line in enumerate(faults):
        text = on_gpu(text, index, line)
    return text


def checks(found):
    return {text.partition(":")[0] for text in found}


def test_a_healthy_machine(examine):
    found = examine(EIGHT_A100S, XID.format("07", 31) + XID.format("07", 13))
    assert found.keys() == {"pass", "skip"}
    hardware = {
        "driver.module",
        "driver.libraries",
        "driver.persistence",
        "gpu.count",
        "gpu.health",
        "gpu.throttle",
        "gpu.links",
        "gpu.uniform",
    }
    assert checks(found["pass"]) == {"host.reachable", *hardware}


def test_what_a_gpu_does_not_support_is_skipped(examine):
    found = examine(machine("550.54.15", "RTX 4090"))
    assert found.keys() == {"pass", "skip"}
    assert {"driver.persistence", "gpu.throttle", "gpu.links"} <= checks(found["skip"])


FAULTY = spoiled(
    "ecc_uncorrected 3",
    "remap 1 0",
    "remap 0 1",
    "throttle 0x49",
    "lanes 8 of 16",
    "nvlinks 10 of 12",
    "persistence 0",
    "lost 1",
)


def test_each_fault_is_named_with_its_gpu(examine):
    found = examine(FAULTY, XID.format("07", 48) + XID.format("0f", 109) + XID.format("ff", 79))
    assert found["fail"] == [
        "gpu.health: GPU 0: 3 uncorrected ECC errors; Xid 48 (uncorrectable memory error) in the kernel log",
        "gpu.health: GPU 1: bad memory waits for a reset to be taken out of use",
        "gpu.health: GPU 2: a memory row could not be remapped, so the GPU must be replaced",
        "gpu.health: GPU 7: GPU is lost; Xid 79 (it fell off the bus) in the kernel log",
        "gpu.throttle: GPU 3 is held back by hardware slowdown, overheating",
        "gpu.links: GPU 4 has 8 of 16 PCIe lanes",
    ]
    assert found["warn"] == [
        "driver.persistence: persistence is off on GPU 6",
        "gpu.health: GPU 1: Xid 109 (it stalled) in the kernel log",
    ]


def test_nvlinks_that_are_down_with_no_lost_gpu_to_explain_it(examine):
    assert examine(spoiled("nvlinks 10 of 12"))["fail"] == ["gpu.links: GPU 0 has 10 of 12 NVLinks up"]


def test_the_inventory_overrides_thresholds(examine):
    thresholds = {"ecc_errors": 3, "throttle_bits": 0x80, "pcie_lanes": 8, "nvlinks": 10, "fatal_xids": [], "gpus": 9}
    hardware = spoiled("ecc_uncorrected 3", "throttle 0x48", "lanes 8 of 16", "nvlinks 10 of 12")
    found = examine(hardware, XID.format("07", 48), thresholds=thresholds)
    assert found["fail"] == ["gpu.count: the driver lists 8 GPUs, but the inventory expects 9"]


def test_xids_from_before_the_driver_was_loaded_again_do_not_count(examine):
    assert not examine(EIGHT_A100S, XID.format("07", 79) + "NVRM: loading NVIDIA UNIX x86_64 Kernel Module\n")["fail"]


@pytest.mark.parametrize("managed", [False, True])
@pytest.mark.parametrize(("error", "check"), [(9, "driver.module"), (18, "driver.libraries")])
def test_a_driver_that_does_not_start_is_one_failure(examine, tmp_path, error, check, managed):
    found = examine(
        EIGHT_A100S.replace("\ninit_error 0", f"\ninit_error {error}"), managed=managed, prefix=str(tmp_path)
    )
    assert ([text.partition(":")[0] for text in found["fail"]], found["unknown"]) == ([check], [])
    assert ("driver.module" in checks(found["pass"])) == (error == 18)


def test_what_cannot_be_read_is_unknown_and_costs_nothing_else(examine):
    found = examine(spoiled("hang MemoryInfo", "hang Throttle", "deny NvLink", "ecc_uncorrected 1"), None, timeout=8)
    assert found["fail"] == ["gpu.health: GPU 3: 1 uncorrected ECC errors"]
    unread = {text.partition(" could not")[0].partition(", since")[0] for text in found["unknown"]}
    assert unread == {
        *("gpu.health: GPU 0", "driver.persistence: GPU 0"),
        *["gpu.health: Xids are unknown"] * (not in_container()),
        *("gpu.throttle: GPU 0,1", "gpu.links: GPU 0,2"),
    }
    assert "gpu.throttle: GPU 2,3,4,5,6,7: no hardware slowdown" in found["pass"]
    assert ("gpu.health" in checks(found["pass"])) == in_container()


def test_a_driver_that_is_slow_to_start_gets_longer(examine):
    found = examine(EIGHT_A100S + "init_seconds 22\n")
    assert found.keys() == {"pass", "skip"}
    assert "gpu.count: the driver lists 8 GPUs" in found["pass"]


def test_a_driver_that_hangs_as_a_whole(examine):
    found = examine(EIGHT_A100S.replace("\ninit_error 0", "\ninit_error -1"), timeout=8)
    assert (found["fail"], checks(found["pass"])) == ([], {"host.reachable"})
    assert {"driver.module", "driver.libraries", "gpu.count", "gpu.health"} <= checks(found["unknown"])


@pytest.mark.parametrize("error", [-1, 15])
def test_a_fatal_xid_shows_even_where_nvml_does_not_start(examine, error):
    found = examine(EIGHT_A100S.replace("\ninit_error 0", f"\ninit_error {error}"), XID.format("07", 79), timeout=6)
    assert checks(found["fail"]) == {"gpu.health"}
    assert "gpu.health: the GPU at 0000:07:00: Xid 79 (it fell off the bus) in the kernel log" in found["fail"]
