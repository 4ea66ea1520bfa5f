"""Through the real pynvml, on a simulated driver. No CUDA code runs here."""

import shutil
from pathlib import Path

import pytest

from tests.lab.fleet import BUILD_SECONDS
from tests.support import having, require, run

pytestmark = [pytest.mark.lab, pytest.mark.stack]

DRIVER = Path(__file__).with_name("driver")


@pytest.fixture
def gpu_inventory(fleet):
    """The host "one" with eight A100s, of which 0-2 are full."""
    require(shutil.which("cc"), "a C compiler, to build the simulated driver")
    run("cc", "-shared", "-fPIC", "-o", fleet.one.opt / "libnvidia-ml.so.1", DRIVER / "nvml.c")
    fleet.one.write("/etc/simnvml.txt", (DRIVER / "a100x8.txt").read_text())
    fleet.one.sh("mv /opt/libnvidia-ml.so.1 /usr/lib/")
    with fleet.edited(deploy_afterwards=False) as inventory:
        inventory["one"]["device"] = "cuda"
        fleet.workspace.write(inventory)
        yield inventory
    fleet.one.sh("rm /usr/lib/libnvidia-ml.so.1")


def upgrade_driver(host):
    host.sh("sed -i 's/^driver .*/driver 580.95.05/' /etc/simnvml.txt")


def test_the_plan_follows_the_driver_and_the_cards(fleet, gpu_inventory):
    refusal = fleet.pyinfra("serve", "-y", "--limit", "one", status=1).text
    assert "cu130 needs driver 580 or newer, and the host has 515.105.01" in refusal
    assert having("fail", fleet.validate()) == {("one", "driver.version")}

    upgrade_driver(fleet.one)
    host = fleet.workspace.json("plan", "--limit", "one")["hosts"]["one"]
    assert (host["stack"], host["device"], host["services"][0]["gpus"]) == ("cu130", "cuda", [3])
    assert host["services"][0]["env"]["CUDA_VISIBLE_DEVICES"] == "3"


@pytest.mark.slow
def test_a_gpu_host_gets_fused_adam_built_for_its_cards(fleet, gpu_inventory):
    upgrade_driver(fleet.one)
    assert "building deepspeed with fused_adam" in fleet.pyinfra("stack", "--limit", "one", timeout=BUILD_SECONDS).text
    op = fleet.one.sh("ls /opt/gpufleet/stacks/*/lib/python3.11/site-packages/deepspeed/ops/adam/fused_adam_op*.so")
    listing = fleet.one.sh(f"{op.partition('/lib/')[0]}/cuda/bin/cuobjdump --list-elf {op}")
    assert [line.rpartition(".sm_")[2] for line in listing.splitlines()] == ["80.cubin"]
