"""DeepSpeed's kernels in a BLOOM."""

import pytest
from packaging.version import Version

from gpufleet.agent.probe.runtime import activated
from gpufleet.agent.trials.compute import only
from tests.gpu import injection
from tests.gpu.machine import PATIENCE
from tests.support import run


@pytest.mark.seconds(240)
def test_a_bloom_with_injected_kernels_agrees_with_the_plain_one(machine, note, pytestconfig):
    packages = machine.torch()["packages"]
    if "deepspeed" not in packages or Version(packages.get("transformers", "5")) >= Version("4.44"):
        pytest.skip("it needs DeepSpeed and transformers 4.43.4 or older, as the Python of cu128-bloom has")
    if not machine.runtime["cuda_home"]:
        pytest.skip("there is no nvcc: put one on the PATH, or set CUDA_HOME")
    caches = dict.fromkeys(("TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR"), str(machine.folder))
    env = activated(machine.python, machine.runtime["cuda_home"]) | only([machine.gpu().uuid]) | caches
    device = "cpu" if pytestconfig.getoption("--on-cpus") else "cuda"
    done = run(machine.python, injection.SCRIPT, device, env=env, cwd=machine.folder, timeout=PATIENCE)
    note("injection", f"the logits are within {injection.gap_in(done.stdout):.0e} of the plain model's")
