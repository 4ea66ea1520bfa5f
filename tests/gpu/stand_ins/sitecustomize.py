"""Simulated CUDA: in any Python with this folder on its path, torch's GPUs are CPU devices.

gloo stands in for NCCL, a C++ extension for a CUDA one, and cpu_adam for fused_adam. Each call is still held against
the real function's signature. The GPUs are those of the simulated driver, in which a process shows while it uses one.
"""

import atexit
import gc
import importlib.machinery
import inspect
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

FOLDER = Path(__file__).parent
# A choice within the usual range, and no measurement.
CONTEXT_MIB = int(os.environ.get("CUDA_SIMULATED_CONTEXT_MIB", 600))
# Of a CPU device, which keeps the burn-in small.
FREE_BYTES = 2 << 20


def gpus():
    """The visible ones."""
    import pynvml

    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    found = {pynvml.nvmlDeviceGetUUID(one): pynvml.nvmlDeviceGetCudaComputeCapability(one) for one in handles}
    pynvml.nvmlShutdown()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    uuids = list(found) if visible is None else visible.split(",") if visible else []
    return [SimpleNamespace(uuid=one.removeprefix("GPU-"), major=found[one][0], minor=found[one][1]) for one in uuids]


def replace(module, name, function):
    signature = inspect.signature(getattr(module, name))

    def checked(*arguments, **options):
        signature.bind(*arguments, **options)
        return function(*arguments, **options)

    setattr(module, name, checked)


def show_in_driver(mib):
    path, uuid = Path(os.environ["SIMNVML_FILE"]), f"uuid GPU-{gpus()[0].uuid}\n"
    idle = path.read_text()
    before, after = idle.split(uuid)
    own, *others = after.split("\ngpu ")
    process = "" if os.environ.get("CUDA_SIMULATED_CONTAINER") else f"process {os.getpid()} {mib} python\n"
    path.write_text("\ngpu ".join([f"{before}{uuid}{own}\nused_mib {mib}\n{process}", *others]))
    atexit.register(path.write_text, idle)


def planted(torch):
    """Lines of faults.txt, such as `UUID slow matmul` or `UUID wrong copy_`, hit a process that sees only that GPU."""
    words = [line.split() for path in FOLDER.glob("faults.txt") for line in path.read_text().splitlines()]
    faults = {name: kind for uuid, kind, name in words if uuid == os.environ.get("CUDA_VISIBLE_DEVICES")}

    def plant(name, result):
        if faults.get(name) == "slow":
            time.sleep(0.05)
        elif faults.get(name) == "wrong":
            result.view(-1)[5] += 1
        return result

    return plant


def fix_torch(torch):
    count, plant = len(gpus()), planted(torch)

    def on_cpu(value):
        if not isinstance(value, str | torch.device) or not str(value).startswith("cuda"):
            return value
        if int(str(value).partition(":")[2] or 0) >= count:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return "cpu"

    class Devices(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            options = {key: on_cpu(one) for key, one in (options or {}).items() if key != "pin_memory"}
            return plant(function.__name__, function(*map(on_cpu, arguments), **options))

    def allocated():
        tensors = [one for one in gc.get_objects() if issubclass(type(one), torch.Tensor) and not one.is_meta]
        return sum({one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors}.values())

    def reserved():
        show_in_driver(CONTEXT_MIB + ((held := allocated()) >> 20))
        return held

    def join(backend, *arguments, real=torch.distributed.init_process_group):
        assert backend == "nccl"
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        real("gloo", *arguments)

    for name, function in {
        "init": lambda: None,
        "synchronize": lambda *_: None,
        "mem_get_info": lambda device: (FREE_BYTES, FREE_BYTES),
        "can_device_access_peer": lambda source, target: True,
        "reset_peak_memory_stats": lambda: None,
        "device_count": lambda: count,
        "set_device": on_cpu,
        "get_device_properties": lambda index: gpus()[index],
        "get_arch_list": lambda: torch._C._cuda_getArchFlags().split(),
        "memory_allocated": allocated,
        "max_memory_allocated": allocated,
        "memory_reserved": reserved,
    }.items():
        replace(torch.cuda, name, function)
    replace(torch.distributed, "init_process_group", join)
    replace(torch.accelerator, "current_accelerator", lambda **_: None)  # or its optimizers would ask for a stream
    Devices().__enter__()


def fix_extensions(module):
    def load(name, sources, extra_cflags, real=module.load):
        assert "kernel.cu" in sources and os.environ["TORCH_CUDA_ARCH_LIST"]
        return real(name, ["binding.cpp"], extra_cflags=[flag for flag in extra_cflags if flag != "-DON_GPU"])

    replace(module, "load", load)


def fix_adam(module):
    module.FusedAdam = module.DeepSpeedCPUAdam


FIXES = {"torch": fix_torch, "torch.utils.cpp_extension": fix_extensions, "deepspeed.ops.adam": fix_adam}


class Finder:
    def find_spec(self, name, path, target=None):
        fix = FIXES.get(name)
        spec = fix and importlib.machinery.PathFinder.find_spec(name, path)
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), fix(module))
        return spec


# A trial's user gets only some of root's variables.
os.environ.setdefault("SIMNVML_FILE", str(FOLDER / "gpus.txt"))
os.environ["OMP_NUM_THREADS"] = "1"  # they spin while they wait for each other, on cores that other tests share
os.environ["DS_ACCELERATOR"] = "cpu"
sys.meta_path.insert(0, Finder())
