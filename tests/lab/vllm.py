"""vLLM services that really serve on lab hosts, with or without the simulated driver, through vllm_on_cpu/."""

import shutil
from pathlib import Path

from tests.lab.fleet import BRIEF_SAMPLE, ONE_THREAD, SMOLLM

PLUGIN = "/opt/vllm_on_cpu"
ON_CPU = ONE_THREAD | {"PYTHONPATH": PLUGIN, "VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCH_COMPILE_DISABLE": "1"}
SMALL = ["--enforce-eager", "--dtype", "float32", "--kv-cache-memory-bytes", "100M"]
CHAT = {"kind": "vllm", "name": "chat", **SMOLLM, "env": ON_CPU, "args": SMALL, "sample": BRIEF_SAMPLE}


def prepare(store, *hosts, on_gpus=False):
    """Give them the stack and the plugin. `on_gpus` is for hosts that get the simulated driver."""
    store.give_vllm(*hosts, on_gpus=on_gpus)
    for host in hosts:
        shutil.copytree(Path(__file__).with_name("vllm_on_cpu"), host.opt / Path(PLUGIN).name)
