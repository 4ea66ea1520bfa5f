"""Debian's real driver on a real kernel. Only the GPU on the PCI bus is simulated. The tests go on from each other."""

import pytest

from tests.lab.guest import COMPONENTS, guest, source
from tests.lab.operator import Operator

pytestmark = [pytest.mark.lab, pytest.mark.slow]

BOOT = "cat /proc/sys/kernel/random/boot_id"
CHANGES = "md5sum /var/lib/dpkg/status; ls /etc/apt/sources.list.d /etc/modprobe.d /etc/systemd/system"
BUS = """\
[Unit]
Before=ssh.service
[Service]
Type=oneshot
ExecStart=/bin/mount --bind /opt/pci /sys/bus/pci/devices
[Install]
WantedBy=multi-user.target
"""
# What Secure Boot turns on.
SIGNED_ONLY = """\
[Unit]
DefaultDependencies=no
Before=systemd-modules-load.service
[Service]
Type=oneshot
ExecStart=/bin/sh -c 'echo 1 >/sys/module/module/parameters/sig_enforce'
[Install]
WantedBy=sysinit.target
"""


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with guest(tmp_path_factory.mktemp("guest")) as host:
        for name, text in {"vendor": "0x10de", "class": "0x030200", "device": "0x20b0"}.items():  # an A100
            host.write(f"/opt/pci/0000:07:00.0/{name}", f"{text}\n")
        host.write("/etc/systemd/system/pci.service", BUS)
        host.sh("systemctl enable --now pci; apt-mark hold openssh-server")
        yield host


@pytest.fixture(scope="module")
def site(tmp_path_factory, host):
    site = Operator(tmp_path_factory.mktemp("module"))
    site.workspace.write({"h": host.ssh_data() | {"driver_source": "distribution"}})
    return site


def install(site, *arguments):
    """It never succeeds, since the module finds no GPU."""
    return site.pyinfra("driver", "-y", *arguments, status=1, timeout=3600).text


def faults(site):
    findings = site.validate("--only", "driver,gpu", "--timeout", 120)
    return {one["check"]: f"{one['message']} {one['fix']}" for one in findings if one["status"] == "fail"}


def test_nothing_changes_without_non_free_or_for_a_branch_that_debian_lacks(site, host):
    before = host.sh(CHANGES)
    assert "Install NVIDIA driver" in faults(site)["driver.module"]
    host.write("/etc/apt/sources.list", source("main"))
    assert "Add contrib, non-free and non-free-firmware" in install(site)
    host.write("/etc/apt/sources.list", source(*COMPONENTS))
    assert "Debian has no driver of branch 580, only 535" in install(site, "--data", "driver_branch=580")
    assert host.sh(CHANGES) == before


def test_it_installs_and_holds(site, host):
    boot = host.sh(BOOT)
    assert "needs a reboot" in install(site)
    assert host.sh(BOOT) == boot
    assert f"{host.sh('uname -r')}, x86_64: installed" in host.sh("dkms status")
    held = set(host.sh("apt-mark showhold").split())
    assert {"nvidia-kernel-dkms", "libcuda1", "libnvidia-ml1", "firmware-nvidia-gsp", "openssh-server"} <= held
    assert not host.sh("dpkg --audit")


def test_after_the_reboot_the_module_runs_and_the_kernel_log_is_quoted(site, host):
    boot = host.sh(BOOT)
    assert "the kernel log says: No NVIDIA GPU found" in install(site, "--data", "driver_reboot=true")
    assert host.sh(BOOT) != boot
    ((check, text),) = faults(site).items()
    assert (check, "Install" in text) == ("driver.module", False)
    assert "is installed, but is not loaded; the kernel log says: No NVIDIA GPU found" in text


def test_a_second_run_neither_installs_nor_reboots(site, host):
    before = host.sh(f"{CHANGES}; {BOOT}")
    assert "No NVIDIA GPU found" in install(site, "--data", "driver_reboot=true")
    assert host.sh(f"{CHANGES}; {BOOT}") == before


def test_an_xid_in_the_real_kernel_log(site, host):
    host.sh("echo 'NVRM: Xid (PCI:0000:07:00): 79, pid=7, GPU has fallen off the bus.' >/dev/kmsg")
    assert "Xid 79" in faults(site)["gpu.health"]


def test_a_kernel_that_takes_only_signed_modules(site, host):
    host.write("/etc/systemd/system/signed.service", SIGNED_ONLY)
    host.sh("systemctl enable signed")
    host.reboot(seconds=600)
    text = faults(site)["driver.module"]
    assert "is rejected" in text
    assert "mokutil --import" in text
