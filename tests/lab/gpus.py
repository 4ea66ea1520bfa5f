"""The simulated driver, on a lab host. It stands in for NVIDIA's libraries, and runs no CUDA code."""

import shutil
from pathlib import Path

from tests.support import require, run

DRIVER = Path(__file__).with_name("driver")
# Driver 515, and eight A100s of which 0-2 are full.
EIGHT_A100S = (DRIVER / "a100x8.txt").read_text()
NEW_DRIVER = EIGHT_A100S.replace("515.105.01", "580.95.05").replace("cuda 11070", "cuda 13000")
# Healthy ones, with values from real machines.
MACHINES = {path.stem: path.read_text() for path in sorted(DRIVER.glob("machines/*.txt"))}
GPUS = {"H100": ("9.0", 81559), "V100": ("7.0", 32768), "RTX 4090": ("8.9", 24564), "A100": ("8.0", 40960)}


def uuid(index):
    return f"GPU-5133a100-0000-4000-8000-{index:012}"


def machine(driver, *names):
    gpus = [
        f"gpu NVIDIA {name}\nuuid {uuid(index)}\ncompute_cap {GPUS[name][0]}\ntotal_mib {GPUS[name][1]}\nused_mib 4\n"
        for index, name in enumerate(names)
    ]
    return f"driver {driver}\ncuda {13000 if driver >= '580' else 12040}\n{''.join(gpus)}"


def on_gpu(text, index, *lines):
    """A machine's description, with more lines for one GPU. A later value wins."""
    blocks = text.split("\ngpu ")
    blocks[index + 1] += "\n" + "\n".join(lines) + "\n"
    return "\ngpu ".join(blocks)


def on_all_gpus(text, *lines):
    for index in range(text.count("\ngpu ")):
        text = on_gpu(text, index, *lines)
    return text


def without_gpu(text, index):
    """As after a boot at which it was not found."""
    blocks = text.split("\ngpu ")
    del blocks[index + 1]
    return "\ngpu ".join(blocks)


def build_cuda(folder):
    require(shutil.which("cc"), "a C compiler, to build the simulated driver")
    run("cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1", DRIVER / "cuda.c")


def build_driver(folder, for_torch=False):
    require(shutil.which("cc"), "a C compiler, to build the simulated driver")
    run("cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", DRIVER / "nvml.c", *["-DFOR_TORCH"] * for_torch)


def dmesg(path):
    """A program that prints a simulated kernel log, since the real kernel has no NVIDIA driver."""
    return f"#!/bin/sh\nexec cat {path}\n"


def simulate(host, text, kernel_log="", for_torch=False):
    if host.run("test -e /usr/lib/libnvidia-ml.so.1", status=None).returncode:
        build_driver(host.opt, for_torch)
        build_cuda(host.opt)
        host.sh("mv /opt/libnvidia-ml.so.1 /opt/libcuda.so.1 /usr/lib/")
        host.write("/usr/local/bin/dmesg", dmesg("/etc/simdmesg.txt"))
        host.sh("chmod +x /usr/local/bin/dmesg")
    host.write("/etc/simnvml.txt", text)
    host.write("/etc/simdmesg.txt", kernel_log)


def unplug(host):
    host.sh("rm -f /usr/lib/libnvidia-ml.so.1 /usr/lib/libcuda.so.1 /usr/local/bin/dmesg")
