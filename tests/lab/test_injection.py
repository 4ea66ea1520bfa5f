"""The real nvcc building transformer_inference in cu128-bloom, for a simulated GPU. test_stacks.py runs a BLOOM."""

import re

import pytest

from tests.lab.gpus import MACHINES, simulate
from tests.lab.hosts import lab
from tests.lab.stacks import STACK, Site

pytestmark = [pytest.mark.lab, pytest.mark.stack, pytest.mark.slow]

RUN = "/opt/gpufleet/current/run"
OPS = f"{STACK}/lib/python3.11/site-packages/deepspeed/ops/transformer/inference"
# What a BLOOM layer calls in float16. DeepSpeed falls back to slow Python for a function that the op lacks.
KERNELS = [
    "allocate_workspace_fp16",
    "qkv_gemm_fp16",
    "softmax_fp16",
    "vector_matmul_fp16",
    "mlp_gemm_fp16",
    "residual_add_bias_fp16",
]
LOAD = "from deepspeed.ops.op_builder import InferenceBuilder; print(*dir(InferenceBuilder().load()))"


def test_transformer_inference_is_built_for_the_gpu_and_loads_with_no_compiler_or_lock(tmp_path, bundle):
    with lab(1) as (host,):
        simulate(host, MACHINES["rtx-3090-vm"])
        site = Site(tmp_path, (host, None), bundle)
        site.write(a={"stack": "cu128-bloom", "deepspeed_ops": ["transformer_inference"]})
        assert "building deepspeed with transformer_inference" in site.deploy("stack", "cu128-bloom")
        assert set(re.findall(r"sm_\d+", host.sh(f"{RUN} cuobjdump --list-elf {OPS}/*.so"))) == {"sm_86"}
        found = site.outcomes("--deep", "--only", "extensions.abi,gpu.arch")
        assert found["a", "extensions.abi"] == "pass: transformer_inference: built for torch 2.10, and loaded\n"
        assert found["a", "gpu.arch"] == "pass: torch, transformer_inference: code for compute capability 8.6\n"
        assert set(KERNELS) <= set(host.sh(f"cd /tmp && {RUN} python -c '{LOAD}'").split())
        assert host.sh("find /root/.cache/torch_extensions -type f; true") == ""
