"""From the kernel's files and log to the finding."""

import pytest

from gpufleet.agent.probe import kernel_module
from gpufleet.plan.no_gpu import no_gpu
from gpufleet.snapshot.hardware import Driver
from tests.fakes import bare

NOT_LOADED = Driver(error="the NVIDIA driver does not start: Driver Not Loaded", fault="no module")
UNKNOWN = Driver(error="the NVIDIA driver does not start: Unknown Error", fault="failed")
ATTEMPT = "[   4.1] nvidia-nvlink: Nvlink Core is being initialized, major device number 246\n"
LOADING = "[   4.2] NVRM: loading NVIDIA UNIX x86_64 Kernel Module  595.71.05\n"
# The lines are as NVIDIA's open-gpu-kernel-modules and Linux's module loader print them.
NO_GPU = "[   4.2] NVRM: No NVIDIA GPU found.\n"
NO_BAR = """\
[   4.2] NVRM: This PCI I/O region assigned to your NVIDIA device is invalid:
         NVRM: BAR1 is 0M @ 0x0 (PCI:0000:3b:00.0)
"""
NO_GSP = """\
[   4.2] NVRM: The NVIDIA GPU 0000:02:00.0 (PCI ID: 10de:1cb3)
         NVRM: installed in this system is not supported by open
         NVRM: nvidia.ko because it does not include the required GPU
"""
NO_ADAPTER = "[   9.0] NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x62:0x40:1860)\n"
REJECTED = "[   4.0] Loading of module with unavailable key is rejected\n"


@pytest.fixture
def finding(tmp_path, monkeypatch):
    def finding(log="", files=("updates/dkms/nvidia-current.ko",), kernel=None, driver=NOT_LOADED, **nvidia):
        index = tmp_path / (kernel or kernel_module.os.uname().release) / "modules.dep"
        index.parent.mkdir()
        index.write_text("".join(f"{file}:\n" for file in files))
        monkeypatch.setattr(kernel_module, "MODULES", tmp_path)
        monkeypatch.setattr(kernel_module, "run", lambda *_: "535.261.03\n")
        monkeypatch.setattr(kernel_module.kernel_log, "read", lambda: log)
        problem = no_gpu(bare(driver=driver, nvidia=nvidia, kernel_module=kernel_module.examine(30)), "525")
        return f"{problem.check}: {problem.message}. {problem.fix}"

    return finding


@pytest.mark.parametrize(
    ("log", "said", "fix"),
    [
        ((ATTEMPT + NO_GPU) * 50, "says: No NVIDIA GPU found.. ", "seated"),
        (ATTEMPT + NO_GPU + ATTEMPT + NO_BAR, "says: This PCI I/O region", "Above 4G"),
        (ATTEMPT + NO_GSP, "not supported by open nvidia.ko", "with the proprietary"),
        (ATTEMPT + NO_GSP + NO_BAR, "BAR1 is 0M", "Above 4G"),
        (REJECTED, "unavailable key", "mokutil"),
        ("", "not loaded. ", "modprobe nvidia"),
    ],
)
def test_an_installed_module_that_does_not_load(finding, log, said, fix):
    text = finding(log)
    assert text.startswith("driver.module: no usable GPU: module 535.261.03 is installed")
    assert (said in text, fix in text, "Install" in text) == (True, True, False), text


def test_nouveau_has_the_gpus(finding):
    log = ATTEMPT + "[ 4.2] NVRM: The NVIDIA probe routine was not called for 1 device(s).\n"
    assert "Blacklist nouveau" in finding(log, nouveau=True)


def test_a_new_kernel_has_no_module(finding):
    text = finding(files=["kernel/nvidia-580srv/nvidia.ko.zst"], kernel="6.8.0-31-generic")
    assert "only for 6.8.0-31-generic" in text
    assert "dkms autoinstall" in text


def test_the_kernels_own_modules_with_that_name_are_no_driver(finding):
    files = ["kernel/drivers/video/fbdev/nvidia/nvidiafb.ko", "kernel/drivers/platform/x86/nvidia-wmi-ec-backlight.ko"]
    assert "Install NVIDIA driver 525" in finding(files=files, driver=Driver(error="none", fault="no library"))


@pytest.mark.parametrize(("driver", "check"), [(UNKNOWN, "driver.module"), (Driver(version="595.71.05"), "gpu.count")])
def test_a_loaded_module_that_cannot_start_its_gpu(finding, driver, check):
    text = finding(ATTEMPT + LOADING + NO_ADAPTER, driver=driver, module_version="595.71.05")
    assert text.startswith(check)
    assert "says: GPU 0000:3b:00.0: RmInitAdapter failed!" in text
    assert "nstall" not in text


def test_a_renter_is_not_told_to_install_a_driver(finding):
    assert "Start the container with GPUs" in finding(files=[], in_container=True)


def test_a_slow_start_names_persistence_mode():
    problem = no_gpu(bare(driver=Driver(error="the NVIDIA driver did not answer", fault="silent")), "525")
    assert problem.unmeasured
    assert "persistence mode" in problem.fix


def test_a_module_that_was_not_looked_for_is_not_called_missing():
    problem = no_gpu(bare(driver=NOT_LOADED), "525")
    assert (problem.message.endswith("Driver Not Loaded"), "nstall" in problem.fix) == (True, False)
