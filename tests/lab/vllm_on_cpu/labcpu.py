"""The entry point, which vLLM finds by the dist-info beside it."""

import os


def platform():
    # Triton would take the simulated driver's GPUs for real ones.
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    return "labcpu_impl.Platform"
