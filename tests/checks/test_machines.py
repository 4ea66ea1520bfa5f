"""Verdicts on machines with real values, read from the simulated driver by the agent's own code."""

import json
import re
import sys

import pytest

from gpufleet.agent.probe.kernel_log import xids_in
from gpufleet.agent.probe.xids import KINDS
from gpufleet.diagnosis import diagnose_text
from gpufleet.plan.refusals import refusals
from tests.fakes import TORCHSERVE, FakeFleet, plan_of, sized, tooling, unmanaged, workers
from tests.lab.gpus import MACHINES, build_driver, on_all_gpus, on_gpu, without_gpu
from tests.support import run

READ = """\
import json, sys
from gpufleet.agent.probe import gpus, kernel
kernel.in_container = lambda: sys.argv[1] == "True"
print(json.dumps(gpus.read(30)))
"""
HARDWARE = "driver,gpu.count,gpu.health,gpu.throttle,gpu.links"
HGX, OLD_HGX, H100, T4 = (MACHINES[name] for name in ("h100-hgx", "a100-hgx", "h100-sxm-cloud", "t4-cloud"))
SMALL = sized(135_000_000, cached_values=11520)


class Machine:
    def __init__(self, folder, text, log):
        (folder / "gpus.txt").write_text(text)
        facts = set(re.findall(r"(?m)^host (\S+)", text))
        env = {"LD_LIBRARY_PATH": str(folder), "SIMNVML_FILE": str(folder / "gpus.txt")}
        inside = "container" in facts
        self.driver = json.loads(run(sys.executable, "-c", READ, inside, env=env).stdout)
        self.nvidia = {"in_container": inside}
        if facts & {"nvswitch", "nvswitch-infiniband"}:
            self.nvidia["switches"] = "pci" if "nvswitch" in facts else "infiniband"
            self.nvidia["fabric_manager"] = {
                "running": not inside,
                "version": None if inside else self.driver["version"],
            }
        self.xids, self.errors = xids_in(log), {"xids": "Operation not permitted"} if inside and not log else {}

    @property
    def snapshot(self):
        return {"driver": self.driver, "nvidia": self.nvidia, "xids": self.xids, "errors": self.errors}

    def findings(self, **data):
        return unmanaged({}, data, **self.snapshot).findings(only=HARDWARE)

    def said(self, *statuses, **data):
        return [f"{one.check}: {one.message}" for one in self.findings(**data) if one.status in statuses]

    def fault(self, **data):
        (found,) = (one for one in self.findings(**data) if one.status in ("fail", "unknown"))
        return f"{found.status} {found.check}: {found.message}\n{found.fix}"

    def plan(self, *wanted, **data):
        return plan_of(workers(*wanted or [{}]) | data, models=SMALL, **self.snapshot)

    def placed(self, *wanted, **data):
        plan = self.plan(*wanted, **data)
        return [[gpu.index for gpu in one.gpus] for one in plan.services[1:]] if plan.release else None


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("machines")
    build_driver(folder)
    return lambda text, log="": Machine(folder, text, log)


def xid(number, rest="pid=7, name=python", bus="18", seconds=900.5):
    return f"[{seconds:12.6f}] NVRM: Xid (PCI:0000:{bus}:00): {number}, {rest}\n"


def action(name, code=1, **where):
    return xid(154, f"GPU recovery action changed from 0x0 (None) to 0x{code} ({name})", **where)


@pytest.mark.parametrize("name", MACHINES)
def test_no_healthy_machine_fails_and_each_that_can_serve_is_placed(machine, name):
    real = machine(MACHINES[name])
    assert real.said("fail", "unknown") == []
    warnings = [text for text in real.said("warn") if not text.startswith("driver.persistence")]
    assert warnings == ["gpu.links: GPU 0 has 8 of 16 PCIe lanes"] * (name == "t4-cloud")
    assert any(text.startswith("gpu.health") for text in real.said("pass"))
    if "\n  mig 1" in MACHINES[name]:
        assert "MIG" in real.plan().problems[0].fix
    else:
        assert real.placed() == [[int(name == "rtx-3090-and-p400")]]
        served = FakeFleet({"h": workers({})}, models=SMALL, **real.snapshot)
        for gpu in served.snapshots["h"].driver.gpus:
            gpu.used_mib = min(gpu.used_mib, 4000)  # the model is a small one
        assert [one for one in served.findings(only="driver,gpu", deep=True) if one.status in ("fail", "unknown")] == []


def test_every_machine_names_its_source():
    assert len(MACHINES) >= 15
    assert [name for name, text in MACHINES.items() if not re.search(r"(?m)^# .*(Source|Recorded)", text)] == []


def test_the_reserve_is_neither_in_use_nor_room(machine):
    real = machine(H100)
    assert [real.driver["gpus"][0][key] for key in ("total_mib", "reserved_mib", "used_mib")] == [81559, 479, 0]
    assert "has room for 79.2 GiB" in real.plan().notes[0].message
    assert machine(T4.replace("515.105.01", "470.256.02")).driver["gpus"][0]["used_mib"] == 388 + 27


def test_a_gpu_with_no_memory_of_its_own(machine):
    real = machine(on_gpu(MACHINES["rtx-3060"], 0, "total_mib 0"))
    assert (real.said("fail", "unknown"), real.driver["gpus"][0]["total_mib"] > 0) == ([], True)


@pytest.mark.parametrize("version", ["470.256.02", "535.54.03", "535.98", "535.104.05", "590.48.01"])
def test_each_drivers_records_of_processes(machine, version):
    text = on_gpu(T4, 0, *(f"process 400000{number} {number}00 python" for number in (1, 2, 3)))
    found = machine(text.replace("515.105.01", version)).driver["gpus"][0]["processes"]
    assert [(one["pid"], one["mib"]) for one in found] == [(4000001, 100), (4000002, 200), (4000003, 300)]


@pytest.mark.parametrize("line", ["process 4000009 160 python", "used_mib 11000"])
def test_a_desktop_with_a_job_on_it_is_not_free(machine, line):
    assert machine(on_gpu(MACHINES["rtx-4000-ada-browser"], 0, line)).placed() is None


@pytest.mark.parametrize("name", ["h100-sxm-cloud", "h100-hgx", "b200-hgx", "h100-container"])
@pytest.mark.parametrize(
    ("fabric", "words"), [("1 0", "is not started"), ("2 0", "is in progress"), ("3 23", "(Insufficient Resources)")]
)
def test_a_gpu_on_which_cuda_cannot_start(machine, name, fabric, words):
    real = machine(on_all_gpus(MACHINES[name], f"fabric {fabric}"))
    assert re.match(f"fail driver.fabric-manager: CUDA cannot start on GPU 0.*{re.escape(words)}", real.fault())
    assert (real.placed(), real.placed({"gpus": [0]})) == (None, None)
    FakeFleet({"h": workers({})}, **real.snapshot).only_fault("fail", "h", "driver.fabric-manager", only="driver,gpu")


@pytest.mark.parametrize("version", ["535.216.03", "550.54.15"])
def test_the_fabric_is_read_from_older_drivers(machine, version):
    assert "in progress" in machine(on_gpu(H100.replace("590.48.01", version), 0, "fabric 2 0")).fault()


def test_the_status_of_a_gpu_that_has_no_fabric_means_nothing(machine):
    assert machine(on_gpu(H100, 0, "fabric 0 999", "nvlinks 0 of 18")).said("fail", "warn", "unknown") == []


def test_a_fabric_that_cannot_be_read_does_not_pass(machine):
    assert machine(on_gpu(H100, 0, "error Fabric 999")).fault().startswith("unknown driver.fabric-manager")
    assert machine(on_gpu(T4, 0, "error Fabric 999")).said("fail", "unknown") == []


def test_a100s_beside_nvswitches_need_fabric_manager_too(machine):
    real = machine(OLD_HGX)
    real.nvidia["fabric_manager"]["running"] = False
    assert (real.fault().startswith("fail driver.fabric-manager"), real.placed()) == (True, None)


def test_a_b200_without_fabric_manager(machine):
    real = machine(on_all_gpus(MACHINES["b200-hgx"], "fabric 2 0"))
    real.nvidia["fabric_manager"] = {"running": False, "version": None}
    assert re.match("(?s)fail driver.fabric-manager: Fabric Manager is not installed.*nvlsm.*ib_umad", real.fault())


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("recovery 1", "needs a reset\nStop what runs there, and reset the GPU: nvidia-smi -r -i 0."),
        ("recovery 2", "needs a reboot\nStop what runs there, and reboot"),
        ("recovery 4", "needs a reset"),
        ("recovery 7", "needs a reboot"),
        ("error EccErrors 16", "needs a reset"),
        ("error Throttle 15", "GPU is lost"),
        ("compute_mode 2", "Prohibited\nAllow CUDA on it: nvidia-smi -c DEFAULT -i 0"),
    ],
)
def test_what_the_driver_holds_against_a_gpu(machine, line, words):
    real = machine(on_gpu(HGX, 0, line))
    assert real.fault().startswith("fail gpu.health: GPU 0: ")
    assert (words in real.fault(), real.placed()) == (True, [[1]])


def test_draining_peers_is_a_warning_and_no_pass(machine):
    real = machine(on_gpu(H100, 0, "recovery 3"))
    assert [text[:10] for text in real.said("warn", "fail")] == ["gpu.health"]
    assert not [text for text in real.said("pass") if text.startswith("gpu.health")]


def test_a_slowdown_that_passes_with_a_change_of_clocks(machine):
    assert machine(on_gpu(H100, 0, "throttle_once 0x8")).said("fail") == []
    assert "hardware slowdown" in machine(on_gpu(H100, 0, "throttle 0x8")).fault()


def test_an_exclusive_gpu_gets_one_process(machine):
    exclusive, shared = on_gpu(H100, 0, "compute_mode 3"), {"share_gpus": True}
    real = machine(exclusive)
    assert (real.placed(shared), real.placed(shared, shared)) == ([[0]], None)
    assert "admits one process" in real.plan(shared | {"gpus": [0]}, shared | {"gpus": [0]}).problems[0].message
    two = TORCHSERVE | {"models": dict.fromkeys("ab", TORCHSERVE["models"]["m"])}
    assert "admits one process" in plan_of({"torchserve": [two]}, **real.snapshot).problems[0].message
    taken = machine(on_gpu(exclusive, 0, "process 4000001 500 python"))
    assert (taken.placed(shared), taken.placed({"gpus": [0]})) == (None, None)
    served = machine(on_gpu(exclusive, 0, "process 4000001 30 nvidia-cuda-mps-server"))
    assert served.placed(shared, shared) == [[0], [0]]


NO_ACTION = on_all_gpus(HGX, "recovery -1")
FATAL_LINES = [
    *(xid(number) for kind in KINDS if kind.fatal and not kind.only_if for number in kind.numbers),
    xid(149, "NETIR_LINK_EVT  Fatal   XC0 i0 Link 14 (0x0215c5c6 0x00000000)"),
    action("GPU Reset Required"),
    action("Node Reboot Required", 2),
    action("Drain and Reset", 4),
    "[  900.500000] NVRM: GPU 0000:18:00.0: GPU has fallen off the bus.\n",
]
SXID = "[  900.500000] nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 62 LTSSM Fault Up\n"


def test_validate_and_diagnose_agree_on_every_xid(machine):
    real = machine(NO_ACTION)
    for line in FATAL_LINES:
        real.xids = xids_in(line)
        assert re.match(
            r"fail gpu.health: GPU 0: Xid \d+ .* at 2\d\d\d-\d\d-\d\d \d\d:\d\d UTC\n.*reboot", real.fault()
        )
        assert (real.placed(), [cause.check for cause in diagnose_text(line).causes]) == ([[1]], ["gpu.health"]), line
    for line in (xid(number) for kind in KINDS if not kind.fatal for number in kind.numbers):
        real.xids = xids_in(line)
        assert (len(real.said("warn")), real.said("fail"), len(diagnose_text(line).causes)) == (1, [], 1), line
    harmless = [xid(13), xid(31), xid(43), xid(94), action("Drain P2P", 3), SXID.replace("Fatal", "Non-fatal")]
    for line in [*harmless, xid(145, "pid=7, name=Fatal, RLW_SRC_TRACK Nonfatal XC1 i0 Link 03")]:
        real.xids = xids_in(line)
        assert (real.said("warn", "fail"), diagnose_text(line).causes) == ([], []), line


def test_a_gpu_that_was_reset_since_is_well_again(machine):
    log = xid(119) + action("GPU Reset Required", seconds=901)
    assert "nvidia-smi -r -i 0" in machine(on_gpu(HGX, 0, "recovery 1"), log).fault()
    real = machine(HGX, log)
    assert (real.said("fail", "warn"), real.placed()) == ([], [[0]])
    assert any("GPU 0 is well again after Xid 119" in text for text in real.said("pass"))


@pytest.mark.parametrize(
    "since",
    [
        xid(154, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)", seconds=950),
        "[  950.000000] nvidia 0000:18:00.0: enabling device (0140 -> 0142)\n",
    ],
)
def test_a_recovery_in_the_log_counts_for_its_gpu_and_what_came_before(machine, since):
    real = machine(NO_ACTION, xid(119) + xid(119, bus="2a") + since)
    assert "GPU 1: Xid 119" in real.fault()
    real.xids = xids_in(since + xid(119, seconds=990))
    assert "GPU 0: Xid 119" in real.fault()


def test_what_a_reset_does_not_fix_stays(machine):
    for line in (xid(79), action("Node Reboot Required", 2)):
        assert "reboot" in machine(HGX, line).fault()
    assert "Xid 31" in machine(HGX, xid(31)).fault(thresholds={"fatal_xids": [31]})


def test_a_fatal_sxid_counts_until_fabric_manager_is_started_again(machine):
    real = machine(HGX, SXID)
    assert diagnose_text(SXID).causes
    real.nvidia["fabric_manager"]["started"] = real.xids[0]["time"] - 800
    assert real.fault().startswith("fail gpu.health: the NVSwitch at 0000:05:00: fatal SXid 20034")
    real.nvidia["fabric_manager"]["started"] += 900
    assert real.said("fail") == []


def gpus_of(name, *lines, host=""):
    """As many copies of that machine's first GPU as there are lines, each with its own."""
    head, first, *_ = MACHINES[name].split("\ngpu ")
    text = "\ngpu ".join([re.sub(r"(?m)^host .*", "", head) + f"\nhost {host}" * bool(host), *[first] * len(lines)])
    for index, line in enumerate(lines):
        text = on_gpu(text, index, f"uuid GPU-{index:036}", f"pci 00000000:{index + 1:02X}:00.0", *line.split(";"))
    return text


def links(*counts, of):
    return [f"nvlinks {count} of {of}" for count in counts]


def lanes(*counts):
    return [f"lanes {count} of 16" for count in counts]


@pytest.mark.parametrize(
    ("text", "fails", "warns"),
    [
        (gpus_of("t4-cloud", *lanes(8, 8, 8, 8)), None, "each of GPU 0,1,2,3 has 8 of 16 PCIe lanes"),
        (on_gpu(HGX, 5, "lanes 8 of 16"), "GPU 5 has 8 of 16 PCIe lanes", None),
        (gpus_of("t4-cloud", *lanes(8, 8, 4, 8)), "GPU 2 has 4 of 16", "each of GPU 0,1,3 has 8"),
        (gpus_of("l40s-cloud", *lanes(16, 4)), "GPU 1 has 4 of 16", None),
        (gpus_of("l40s-cloud", *lanes(16, 16, 8, 8)), None, "each of GPU 2,3 has 8"),
        (gpus_of("rtx-3090-vm", *lanes(16, 4)), None, "GPU 1 has 4 of 16"),
        (gpus_of("rtx-3090-vm", *lanes(*[16] * 7, 8)), "GPU 7 has 8 of 16", None),
        (gpus_of("l40s-cloud", "lanes 16 of 16", "lanes 8 of 8"), None, "GPU 1 is in a slot of 8"),
        (on_gpu(HGX, 3, "nvlinks 17 of 18"), "GPU 3 has 17 of 18 NVLinks up", None),
        (on_all_gpus(HGX, "nvlinks 0 of 18"), "each of GPU 0,1,2,3,4,5,6,7 has 0 of 18", None),
        (on_all_gpus(HGX, "nvlinks 0 of 0"), "has 0 NVLinks up", None),
        (on_all_gpus(HGX, "nvlinks 14 of 18"), None, "has 14 of 18"),
        (on_gpu(H100, 0, "nvlinks 0 of 18"), "GPU 0 has 0 of 18", None),
        (on_all_gpus(OLD_HGX, "nvlinks 0 of 12"), "has 0 of 12", None),
        (gpus_of("a100-hgx", *links(12, 12, 0, 0, of=12)), "each of GPU 2,3 has 0 of 12", None),
        (gpus_of("a100-pcie", *links(12, 12, 0, 0, of=12)), None, None),
        (gpus_of("a100-pcie", *links(8, 8, 8, 0, of=12)), "GPU 3 has 0 of 12", None),
        (gpus_of("h100-nvl", *links(12, 12, 0, of=18)), None, None),
        (gpus_of("h100-nvl", *links(12, 12, 12, 8, of=18)), "GPU 3 has 8 of 18", None),
        (gpus_of("v100-pair", *links(6, 6, 5, 5, of=6)), "each of GPU 2,3 has 5 of 6", None),
        (gpus_of("v100-pair", *links(4, 4, 5, 5, of=6)), None, "each of GPU 0,1 has 4 of 6"),
        (gpus_of("a100-hgx", "mig 1", *links(0, 8, 12, of=12), host="nvswitch"), None, None),
        (on_gpu(HGX, 2, "fabric 3 0 2"), "GPU 2 reports its NVLink fabric as unhealthy", None),
        (on_gpu(HGX, 2, "fabric 3 0 3"), None, "GPU 2 reports its NVLink fabric as limited"),
    ],
    ids=lambda value: "" if value and "\n" in value else None,
)
def test_links_are_judged_against_siblings(machine, text, fails, warns):
    real = machine(text)
    for status, words in (("fail", fails), ("warn", warns)):
        found = [text for text in real.said(status) if not text.startswith("driver.persistence")]
        assert [words in text and text.startswith("gpu.links") for text in found] == [True] * bool(words), found


def test_links_are_judged_against_the_inventory(machine):
    assert "8 of 16 PCIe lanes" in machine(T4).fault(thresholds={"pcie_lanes": 16})
    assert not [text for text in machine(T4).said("warn", "fail", thresholds={"pcie_lanes": 8}) if "links" in text]
    assert "0 of 12 NVLinks" in machine(MACHINES["a100-pcie"]).fault(thresholds={"nvlinks": 12})


def with_p400(text, *lines):
    p400 = MACHINES["rtx-3090-and-p400"].split("\ngpu ")[1].replace("000000000000", "000000000400")
    return "\n".join([text, f"gpu {p400}", *lines])


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize("name", ["h100-sxm-cloud", "rtx-4080-super-kde"])
def test_a_display_gpu_decides_no_stack(machine, name, device):
    real = machine(with_p400(MACHINES[name]))
    stack = real.plan(device=device).stack
    assert (stack.lock.name, stack.build.accelerator, len(stack.build.architectures)) == ("cu130", "cuda", 1)
    assert (real.placed(device=device), real.placed({}, {}, device=device)) == ([[0]], None)


def test_a_display_gpu_decides_no_verdict_until_a_service_names_it(machine):
    real = machine(with_p400(H100, "lanes 1 of 16", "throttle 0x8", "recovery -1"), xid(119, bus="21"))
    assert real.said("fail", "warn", "unknown") == []
    assert unmanaged(tooling(architectures=[(9, 0)]), **real.snapshot).said("gpu.arch").startswith("pass")
    assert {text[:10] for text in real.said("fail", torchserve=[TORCHSERVE | {"gpus": [1]}])} == {
        "gpu.health",
        "gpu.thrott",
    }
    assert real.plan({"gpus": [0]}, {"gpus": [1]}).problems[0].check == "gpu.arch"


def test_a_display_gpu_neither_hides_a_loss_nor_is_missed(machine):
    fleet = FakeFleet({"h": workers({})}, **machine(with_p400(HGX)).snapshot)
    gpus = fleet.snapshots["h"].driver.gpus
    for fleet.snapshots["h"].driver.gpus, status in ((gpus[:8], "pass"), ([*gpus[:7], gpus[8]], "fail")):
        for fleet.hosts["h"]["thresholds"] in ({}, {"gpus": 8}):
            assert fleet.said("gpu.count").startswith(status)


def test_a_display_gpu_that_the_driver_does_not_run(machine):
    real = machine(H100)
    real.nvidia |= {"gpus_on_bus": ["0000:00:09.0", "0000:21:00.0"], "old_displays": ["0000:21:00.0"]}
    assert real.said("fail") == []


def test_only_named_gpus_decide_the_stack(machine):
    real = machine(with_p400(H100, "total_mib 24576", "display 0"))
    assert (real.plan().problems[0].check, real.plan({"gpus": [0]}).stack.lock.name) == ("gpu.arch", "cu130")
    fleet = FakeFleet({"h": workers({"gpus": [0]})}, models=SMALL, **real.snapshot)
    assert [one for one in fleet.findings(only="gpu", deep=True) if one.status in ("fail", "unknown")] == []


def test_ids_that_now_mean_other_gpus_stop_a_deploy(machine):
    fleet = FakeFleet({"h": workers({"gpus": [1]})}, models=SMALL, **machine(HGX).snapshot)
    left = machine(without_gpu(HGX, 0)).driver
    fleet.snapshots["h"].driver = type(fleet.snapshots["h"].driver).model_validate(left)
    assert "the GPU 1 that it was deployed on is now GPU 0" in refusals(fleet.changes("h"))[0].message
    fleet.only_fault("fail", "h", "gpu.count")
    fleet.hosts["h"]["fastchat_workers"][0]["gpus"] = [0]
    assert refusals(fleet.changes("h")) == []


@pytest.mark.parametrize(
    "lines",
    [["recovery 1"], ["ecc_uncorrected 2"], ["remap 0 1"], ["throttle 0x40"], ["fabric 2 0"], ["compute_mode 2"]],
)
def test_a_renter_is_sent_to_the_provider(machine, lines):
    fault = machine(on_gpu(MACHINES["h100-container"], 0, *lines)).fault()
    assert ("Ask the machine's provider to" in fault, re.search("nvidia-smi|systemctl|sudo", fault)) == (True, None)


def test_on_a_machine_of_ones_own_the_kernel_log_is_needed(machine):
    real = machine(H100)
    real.errors = {"xids": "Operation not permitted"}
    assert re.match('(?s)unknown gpu.health: Xids are unknown.*"_sudo"', real.fault())


def test_a_renter_of_a100s(machine):
    text = MACHINES["a100-container"]
    real = machine(text)
    assert any("Xids are not examined" in one for one in real.said("skip"))
    assert [one.fix[:31] for one in real.findings() if one.status == "warn"] == ["Only the machine's provider can"]
    assert machine(on_all_gpus(text, "nvlinks 0 of 12")).fault().startswith("fail driver.fabric-manager")
    assert real.plan(stack="cu130").problems[0].fix.startswith("Rent a machine with driver 580")
    others = machine(on_gpu(text, 0, "hidden 1"))
    assert (others.said("fail", "unknown"), others.placed()) == ([], [[1]])


def test_a_service_in_a_container_cannot_be_traced(machine):
    fleet = FakeFleet({"h": workers({})}, models=SMALL, **machine(MACHINES["h100-container"]).snapshot)
    gpu = fleet.snapshots["h"].driver.gpus[0]
    gpu.processes = []
    assert fleet.said("gpu.ids").startswith("skip")
    gpu.used_mib = 0
    assert fleet.said("gpu.ids").startswith("unknown")
