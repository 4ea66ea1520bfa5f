"""The burn-in, with a real torch whose GPUs are CPU devices, on the simulated driver."""

import json
import re
import shutil

import pytest

from tests.lab.gpus import on_gpu, simulate, uuid
from tests.lab.hosts import lab
from tests.lab.operator import Operator
from tests.support import ROOT, eventually, having

pytestmark = [pytest.mark.lab, pytest.mark.stack]

STAND_INS = ROOT / "tests/gpu/stand_ins"
H100S = (STAND_INS / "gpus.txt").read_text()
# Other files test these, which take minutes.
IGNORED = ["stack.packages", "extensions.abi", "extensions.build", "gpu.compute", "network.collective"]
LOADS = "pgrep -fc 'class Benc[h]'; true"
BRIEF = ("--minutes", "0.02")


class Site(Operator):
    def __init__(self, folder, host, store):
        super().__init__(folder)
        self.host = host
        store.give_stack(host, on_gpus=True)
        (self.library,) = host.opt.glob("gpufleet/stacks/cu130-*/lib/python3.??")
        shutil.copy(STAND_INS / "sitecustomize.py", self.library)
        (self.library / "gpus.txt").symlink_to("/etc/simnvml.txt")
        self.entry = {"stack": "cu130", "deepspeed_ops": [], "bundle": str(store.bundle), "ignore_checks": IGNORED}

    def plant(self, machine=H100S, faults=""):
        """Other tests share the cores, so only what is planted may count as slow."""
        shares = dict.fromkeys(("slow_warn_share", "slow_fail_share"), 0.9 if faults else 1)
        self.workspace.write({"h": self.host.ssh_data() | self.entry | {"thresholds": shares}})
        simulate(self.host, machine)
        (self.library / "faults.txt").write_text(faults)

    def burn_in(self, *arguments, status):
        findings = self.workspace.json("burn-in", *BRIEF, *arguments, status=status, timeout=600)["findings"]
        return [f"{one['status']} {one['check']}: {one['message']}" for one in findings if one["status"] != "pass"]

    def report(self):
        return json.loads((self.workspace.path / "acceptance/h.json").read_text())


@pytest.fixture(scope="module")
def site(tmp_path_factory, store):
    with lab(1) as (host,):
        site = Site(tmp_path_factory.mktemp("burn-in"), host, store)
        site.plant()
        with site.running("gpufleet", "onboard", "h", *BRIEF, until="starting its services") as killed:
            site.output = killed.seen
        assert "it has passed the burn-in already" in site.invoke("onboard", "h", *BRIEF).text
        yield site


def test_an_onboarding_measures_everything_and_does_not_pass_cpus_off_as_gpus(site):
    report = site.report()
    assert "h: each GPU by itself, 1 of 2; the hottest has 59 °C" in site.output
    assert {"gpu.speed", "gpu.bandwidth", "gpu.memtest", "gpu.burn"} <= {
        c for _, c in having("pass", report["findings"])
    }
    dtypes = {f"matmul_{dtype}" for dtype in ("fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "sustained")}
    copies = {"memory_copy", "host_to_device", "device_to_host", "peer_copy", "all_reduce"}
    assert {one["name"] for one in report["rates"]} == dtypes | copies
    assert {one["kind"] for rate in report["rates"] for one in rate["references"]} == {"host"}
    assert (report["verdict"], report["simulated"]) == ("ACCEPTED WITHOUT ITS GPU TESTS", True)
    assert report["sensors"][uuid(1)]["samples"][0] | {"seconds": 0} == {
        "seconds": 0,
        "celsius": 59,
        "watts": 629,
        "mhz": 1980,
        "slowdowns": 1,
    }
    assert re.match(r"\d+ x ", report["machine"]["system"]["CPU"])
    assert site.host.sh(f"ls /tmp | grep gpufleet; {LOADS}") == "0"
    assert "the GPUs were simulated" in site.invoke("validate", "--only", "host.disk", "--format", "html").stdout


def test_planted_slowness_and_corruption_are_found_on_their_gpu_with_a_cause(site):
    site.plant(on_gpu(H100S, 1, "power_limit 200 of 700"), f"{uuid(1)} slow _scaled_mm\n{uuid(0)} wrong matmul\n")
    wrong, *others = site.burn_in("--only", "gpu.speed", status=1)
    (slow,) = (one for one in others if "GPU 1" in one)
    assert wrong.startswith("fail gpu.speed: GPU 0: matmul_fp64: 1 of 16384 entries of an exact product are not")
    assert slow.startswith("fail gpu.speed: GPU 1 is slow: matmul_fp8 is ")
    assert "likely cause: the power limit of GPU 1 is lowered to 200 of 700 W\nsimulated GPUs" in slow


def loading(site, minutes="5"):
    """With GPU 0 in another's use."""
    site.plant(on_gpu(H100S, 0, "process 1 900 train", "used_mib 900"))
    words = ("burn-in", "--minutes", minutes, "--only", "gpu.burn")
    return site.running("gpufleet", *words, until="timing 1 GPU")


def test_a_gpu_in_use_is_left_alone_and_errors_under_load_fail_the_other(site):
    with loading(site, "0.05") as process:
        pid = eventually(lambda: site.host.sh("pgrep -f 'class Benc[h]'; true"))
        assert f"CUDA_VISIBLE_DEVICES={uuid(1)}\0" in site.host.sh(f"cat /proc/{pid}/environ")
        site.host.sh("cat >>/etc/simnvml.txt", input="ecc_uncorrected 2\nthrottle 0x48\ncelsius 91\n")
        output = process.communicate(timeout=300)[0]
    assert process.returncode == 1
    assert "GPU 0 not tested: it is in use by systemd (pid 1 of root)" in output
    assert "GPU 1 had 2 uncorrected ECC errors during the burn-in" in output
    assert "GPU 1 was held back under load by hardware slowdown, overheating, at up to 91 °C" in output


def test_a_job_that_shows_only_by_its_memory_is_seen_before_its_gpus_turn(site):
    site.plant(faults=f"{uuid(0)} slow matmul")
    with site.running("gpufleet", "burn-in", *BRIEF, "--only", "gpu.speed", until="timing 2 GPUs") as process:
        eventually(lambda: site.host.sh(LOADS) == "1")
        site.host.sh("cat >>/etc/simnvml.txt", input="used_mib 9000\n")
        output = process.communicate(timeout=120)[0]
    assert f"GPU 1 not tested: the burn-in stopped, since another process began to use the GPU {uuid(1)}" in output


def test_it_yields_to_a_job_that_starts_meanwhile(site):
    with loading(site) as process:
        eventually(lambda: site.host.sh(LOADS) == "1")
        site.host.sh("cat >>/etc/simnvml.txt", input="process 1 900 train\n")
        output = process.communicate(timeout=120)[0]
    assert "GPU 1 not tested: the burn-in stopped, since systemd (pid 1) began to use the GPU" in output
    assert (process.returncode, site.host.sh(LOADS)) == (1, "0")


@pytest.mark.parametrize("lost", ["the control machine", "the agent"])
def test_the_load_ends_by_itself(site, lost):
    with loading(site):
        pid = eventually(lambda: site.host.sh("pgrep -f 'class Benc[h]'; true"))
        if lost == "the agent":
            eventually(lambda: "libtorch" in site.host.sh(f"cat /proc/{pid}/maps"))
            site.host.sh(f"kill -9 $(ps -o ppid= -p {pid})")
    eventually(lambda: site.host.sh(LOADS) == "0", 30)


@pytest.mark.slow
def test_the_load_ends_two_minutes_after_the_network_is_cut(site):
    control = site.host.sh("echo $SSH_CONNECTION").split()[0]
    with loading(site, "30"):
        eventually(lambda: site.host.sh(LOADS) == "1")
        port = site.host.sh(
            "ss -Htn 'sport = 22' | awk '{print $5}' | grep -v \":$(echo $SSH_CLIENT | cut -d' ' -f2)$\""
        )
        with site.host.dropping(f"ip saddr {control} tcp sport {port.rpartition(':')[2]}"):
            assert site.host.sh(f"sleep 60; {LOADS}") == "1"
            eventually(lambda: site.host.sh(LOADS) == "0", 90)


@pytest.mark.slow
def test_a_host_that_dies_under_load_is_refused_with_a_report(site):
    site.plant()
    with site.running("gpufleet", "onboard", "h", "--minutes", "5", until="timing 2 GPUs") as process:
        eventually(lambda: site.host.sh(LOADS) == "1")
        site.host.run("systemctl poweroff --force", status=None)
        output = process.communicate(timeout=300)[0]
    assert (process.returncode, site.report()["verdict"]) == (1, "REFUSED"), output
    page = (site.workspace.path / "acceptance/h.html").read_text()
    assert ("the host stopped answering during the burn-in" in page, "cores" in page) == (True, True)
