"""Builds, in vLLM's stack, what vLLM builds when it first runs on a GPU: vllm_builds.py small|sampler"""

import os
import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver
from triton.runtime import build


@triton.jit
def double(values):
    tl.store(values, tl.load(values) * 2)


source = Path(driver.__file__).with_name("driver.c")
build._build(
    "utils", str(source), os.environ["TMPDIR"], driver.library_dirs(), driver.include_dirs, driver.libraries, []
)
kernel = triton.compile(triton.compiler.ASTSource(double, {"values": "*fp32"}), GPUTarget("cuda", 90, 32))
assert kernel.asm["cubin"].startswith(b"\x7fELF")

os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "9.0a"
from flashinfer.jit import gen_jit_spec  # noqa: E402
from flashinfer.jit.sampling import gen_sampling_module  # noqa: E402

small = Path(os.environ["TMPDIR"], "small.cu")
small.write_text('#include <cuda.h>\n__global__ void nothing() {}\nextern "C" int start() { return cuInit(0); }\n')
(gen_sampling_module() if sys.argv[1] == "sampler" else gen_jit_spec("small", [small])).build_and_load()
print("all built")
