"""The long compiles: the real nvcc building for simulated GPUs, and the older stacks' own compilers."""

import re
import shutil
from pathlib import Path

import pytest

from tests.lab.gpus import EIGHT_A100S, machine, simulate
from tests.lab.stacks import SERVING, STACK, Site
from tests.support import require, run

pytestmark = [pytest.mark.lab, pytest.mark.stack, pytest.mark.slow]


@pytest.fixture(scope="module")
def site(tmp_path_factory, pair, bundle):
    return Site(tmp_path_factory.mktemp("older"), pair, bundle)


def built_for(host, stack=STACK):
    op = f"{stack}/lib/python3.11/site-packages/deepspeed/ops/adam/fused_adam_op*.so"
    return re.findall(r"\.(sm_\d+)\.cubin", host.sh(f"{stack}/cuda/bin/cuobjdump --list-elf {op}"))


def test_identical_hosts_build_fused_adam_once_for_exactly_their_gpus(site):
    for host in (site.a, site.b):
        simulate(host, machine("580.95.05", "V100", "RTX 4090"))
    site.write(a={}, b={"prefix": "/opt/other"})
    log = site.deploy("stack", "cu128")
    assert (log.count("building deepspeed with fused_adam, once\n"), log.count("reusing fused_adam")) == (1, 1)
    assert built_for(site.a) == built_for(site.b, "/opt/other/current/stack") == ["sm_70", "sm_89"]
    found = site.outcomes("--strict")
    assert found["b", "gpu.arch"] == "pass: torch, fused_adam: code for compute capability 7.0, 8.9\n"
    assert found["b", "toolkit.version"] == "pass: nvcc is 12.8, as torch's CUDA is\n"
    site.pyinfra("remove", "-y", "--limit", "b")


def test_gpus_that_do_not_compute_are_the_one_cause(site):
    """The simulated ones have no CUDA behind them."""
    site.write(a={"ignore_checks": ["gpu.uniform"]})
    assert "GPU 0,1: RuntimeError" in site.the_failure("a", "gpu.compute", "--deep", "--only", "gpu")["message"]
    found = site.outcomes("--deep", "--only", "extensions.build")
    assert found["a", "extensions.build"].startswith("skip: a new extension builds and loads, but does not run")


def test_cu128_builds_for_the_cpu(site):
    site.write(a=SERVING | {"stack": "cu128"})
    site.deploy("serve", "cu128")
    site.assert_serves_deeply("a", "cu128")
    site.a.sh("systemctl stop 'gpufleet-*'")
    site.a.sh(f"cd /opt/gpufleet/stacks; ls | grep -v $(basename $(realpath {STACK})) | xargs -r rm -r")
    site.write(a={"managed": False, "device": "cpu", "python": f"{STACK}/bin/python", "user": "ops"})
    said = site.outcomes("--deep", "--only", "extensions.build")["a", "extensions.build"]
    assert said.startswith("pass: ops built, loaded and ran an extension; cpu_adam is within")


def test_cu117_says_which_ops_it_goes_without(site):
    simulate(site.b, EIGHT_A100S)
    site.write(b={})
    assert "the host has no CUDA 11 toolkit, so cu117 goes without fused_adam" in site.deploy("stack", "cu117")
    found = site.outcomes("--deep", "--only", "toolkit,stack,gpu.arch")
    assert found["b", "toolkit.files"].startswith("warn: the host has no CUDA 11 toolkit")
    assert [found["b", check][:4] for check in ("stack.packages", "gpu.arch", "toolkit.version")] == [
        "pass",
        "pass",
        "skip",
    ]


@pytest.fixture(scope="module")
def cuda_11_8(site, tmp_path_factory):
    """Debian 12's own toolkit, from the non-free part of this machine's mirror, on both hosts."""
    sources = Path("/etc/apt/sources.list.d/debian.sources")
    require(sources.exists(), "Debian 12, for its CUDA 11.8")
    folder = site.a.opt / "debs"
    (folder / "lists/partial").mkdir(parents=True)
    (folder / "all.sources").write_text(re.sub("(?m)^Components:.*", "Components: main non-free", sources.read_text()))
    settings = {
        "Etc::sourcelist": folder / "all.sources",
        "Etc::sourceparts": "-",
        "State::lists": folder / "lists",
        "Cache": folder,
    }
    apt = ["apt-get", *(f"-oDir::{key}={value}" for key, value in settings.items())]
    run(*apt, "update", timeout=600)
    packages = ["nvidia-cuda-toolkit", "nvidia-cuda-dev", "libthrust-dev", "libcub-dev", "libcu++-dev", "libcudart11.0"]
    run(*apt, "download", *packages, cwd=folder, timeout=1800)
    unused = "--exclude 'libcu[!d]*.a' --exclude 'libnpp*'"
    unpack = f"for one in *.deb; do dpkg-deb --fsys-tarfile $one | tar x -C root {unused}; done"
    run("sh", "-c", f"mkdir root && {unpack} && tar cf ../cuda.tar -C root usr etc", cwd=folder, timeout=900)
    shutil.rmtree(folder)
    (site.b.opt / "cuda.tar").hardlink_to(site.a.opt / "cuda.tar")
    for host in (site.a, site.b):
        host.sh("tar xf /opt/cuda.tar -C / --skip-old-files && rm /opt/cuda.tar")


def test_cu117_builds_with_the_hosts_cuda_11(site, cuda_11_8):
    simulate(site.b, EIGHT_A100S)
    site.write(b={})
    assert "building deepspeed with fused_adam" in site.deploy("stack", "cu117")
    assert built_for(site.b) == ["sm_80"]
    found = site.outcomes("--only", "toolkit")
    assert re.fullmatch(
        "pass: nvcc in .* is 11.8, but .* 11.7; a minor difference is harmless\n", found["b", "toolkit.version"]
    )
    assert [found["b", check][:4] for check in ("toolkit.files", "toolkit.compiler")] == ["pass"] * 2


def test_an_unmanaged_environment_with_an_nvcc_of_another_major_fails(site, cuda_11_8):
    site.write(a={"managed": False, "python": f"{STACK}/bin/python", "cuda_home": "/usr"})
    message = site.the_failure("a", "toolkit.version", "--only", "toolkit.version")["message"]
    assert message == "nvcc in /usr is 11.8, but torch was built for CUDA 12.8"
    site.a.sh("rm -r /opt/gpufleet")


def test_cu117_builds_for_the_cpu(site):
    site.write(b=SERVING | {"stack": "cu117"})
    site.deploy("serve", "cu117")
    site.assert_serves_deeply("b", "cu117")
