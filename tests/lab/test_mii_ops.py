"""DeepSpeed-MII and its real ops, deployed on simulated GPUs. With no CUDA behind them, its ranks cannot start."""

import re

import pytest

from tests.lab.fleet import SMOLLM
from tests.lab.gpus import NEW_DRIVER, simulate
from tests.lab.operator import BUILD_SECONDS, Operator

pytestmark = [pytest.mark.lab, pytest.mark.stack, pytest.mark.slow]

RUN = "/opt/gpufleet/current/run"
SITE = "/opt/gpufleet/current/stack/lib/python3.11/site-packages"


@pytest.fixture(scope="module")
def host(pair):
    simulate(pair[0], NEW_DRIVER)
    return pair[0]


@pytest.fixture(scope="module")
def site(tmp_path_factory, host, bundle):
    operator = Operator(tmp_path_factory.mktemp("mii"))
    service = {"name": "chat", **SMOLLM, "gpu_count": 3, "config": {"max_length": 512}}
    operator.workspace.write({"h": host.ssh_data() | {"bundle": str(bundle), "mii": [service]}})
    operator.gather()
    operator.log = operator.pyinfra("serve", "-y", status=1, timeout=BUILD_SECONDS).text
    return operator


def test_its_ops_are_built_for_the_gpus_and_load(site, host):
    libraries = host.sh(f"find {SITE}/deepspeed -name '*.so'").split()
    assert len(libraries) == 5
    for library in libraries:
        assert set(re.findall(r"sm_\d+", host.sh(f"{RUN} cuobjdump --list-elf {library}"))) == {"sm_80"}
    ops = "cutlass_ops, fused_adam, inference_core_ops, ragged_device_ops, ragged_ops"
    found = site.outcomes("--deep", "--only", "extensions.abi,gpu.arch")
    assert found["h", "extensions.abi"] == f"pass: {ops}: built for torch 2.14, and loaded\n"
    assert found["h", "gpu.arch"].startswith(f"pass: torch, {ops}:")


def test_the_deploy_fails_with_the_cause_and_not_at_its_deadline(site, host):
    assert "chat keeps exiting" in site.log
    assert re.search("Its first error: .*(NVIDIA driver|CUDA|GPU)", site.log)
    assert "'deepspeed', '-i', 'localhost:3,4,5'" in host.sh("journalctl -u gpufleet-chat")
    assert host.sh("find /opt/gpufleet/var -name build.ninja") == ""
