"""A platform for vLLM: the CUDA wheel's CPU path, whose missing C++ kernels are in labcpu_worker.py."""

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class Platform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # x86 would demand triton-cpu

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = "labcpu_worker.Worker"
        config.compilation_config.custom_ops = ["none"]
        super().check_and_update_config(config)
