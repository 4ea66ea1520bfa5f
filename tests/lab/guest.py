"""Debian 12 with its own kernel, under QEMU's software emulation. It reaches nothing, and is reached on loopback.

With the driver, its apt source is a folder of Debian's real packages. Emulated, DKMS would compile for hours, so
gpufleet first installs the driver in a chroot of the same system, at this machine's speed. The guest's DKMS finds that
build as a tarball.
"""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.lab.hosts import LabHost
from tests.lab.store import FOLDER
from tests.support import ROOT, eventually, free_ports, require, run, turn

PROGRAMS = ("qemu-system-x86_64", "qemu-img", "mmdebstrap", "mke2fs", "apt-ftparchive")
COMPONENTS = ("main", "contrib", "non-free", "non-free-firmware")
BASE = "systemd-sysv,udev,dbus,openssh-server,python3,kmod,procps,iproute2"
BUILD_SECONDS = 3600
INSTALL = """\
import json, pathlib, sys, tempfile
from agent.actions.driver.apt_distribution import Debian
packages = Debian(json.loads(sys.argv[1]), pathlib.Path(tempfile.mkdtemp()))
packages.check_driver()
packages.install_driver()
"""
FILES = {
    "etc/fstab": "/dev/vda / ext4 defaults 0 0\n",
    "etc/hostname": "guest\n",
    "etc/hosts": "127.0.0.1 localhost guest\n",
    "etc/resolv.conf": "",
    "etc/systemd/network/all.network": "[Match]\nName=e*\n[Network]\nDHCP=ipv4\n",
    # Emulated, compressing it takes minutes.
    "etc/initramfs-tools/conf.d/quick": "MODULES=list\nCOMPRESS=gzip\nCOMPRESSLEVEL=1\n",
}


def source(*components):
    return f"deb [trusted=yes] file:/srv/debian bookworm {' '.join(components)}\n"


def _in_chroot(root, *command):
    mounts = 'mount --rbind /dev "$0/dev" && exec chroot "$0" "$@"'
    namespaces = ("unshare", "--mount", "--pid", "--fork", "--kill-child", f"--mount-proc={root}/proc")
    return run(*namespaces, "sh", "-c", mounts, root, *command, timeout=BUILD_SECONDS).stdout


def _bootstrap(root, kernel):
    """From the sources of this machine, which must be a Debian 12 too."""
    targets = run("apt-get", "indextargets", "--format", "$(REPO_URI) $(RELEASE)", "Origin: Debian").stdout
    suites = [line for line in dict.fromkeys(targets.splitlines()) if line.endswith(("bookworm", "bookworm-security"))]
    require(suites, "Debian 12's package lists: apt-get update")
    options = ("--variant=apt", f"--include={kernel},{BASE}", '--aptopt=Acquire::Check-Valid-Until "false"')
    sources = (f"deb {suite} {' '.join(COMPONENTS)}" for suite in suites)
    run("mmdebstrap", *options, "bookworm", root, *sources, timeout=BUILD_SECONDS)


def _build_module(root, built, kernel):
    run("cp", "-a", root, built, timeout=600)
    shutil.copy("/etc/hosts", built / "etc")
    shutil.copytree(ROOT / "src/gpufleet/agent", built / "agent")
    wanted = {"kernel": kernel, "modules": "proprietary", "branch": 580, "least": 525, "most": 999}
    _in_chroot(built, "python3", "-c", INSTALL, json.dumps(wanted | {"held": [], "env": {}}))
    (module,) = (path.name for path in built.glob("usr/src/nvidia-current-*"))
    tarball = f"{module}.dkms.tar.gz"
    _in_chroot(
        built, "dkms", "mktarball", "/".join(module.rsplit("-", 1)), "-k", kernel, "--archive", f"/tmp/{tarball}"
    )
    (root / "usr/share/nvidia-current-dkms").mkdir()
    shutil.move(built / "tmp" / tarball, root / "usr/share/nvidia-current-dkms")


def _publish(packages, folder):
    """Each in the component that Debian has it in."""
    for component in COMPONENTS:
        (folder / "pool" / component).mkdir(parents=True)
    for package in packages:
        section = run("dpkg-deb", "--field", package, "Section").stdout
        shutil.move(package, folder / "pool" / (section.rpartition("/")[0] or "main") / package.name.replace("%", ""))
    for component in COMPONENTS:
        index = folder / "dists/bookworm" / component / "binary-amd64/Packages"
        index.parent.mkdir(parents=True)
        index.write_text(run("apt-ftparchive", "packages", f"pool/{component}", cwd=folder).stdout)
    (folder / "dists/bookworm/Release").write_text(
        run("apt-ftparchive", "release", "dists/bookworm", cwd=folder).stdout
    )


def _build(work, with_driver):
    cache, root, built = work.parent, work / "root", work / "built"
    _bootstrap(root, "linux-image-cloud-amd64" if with_driver else "linux-image-amd64")  # only that has Soft-RoCE
    (kernel,) = (path.name for path in root.glob("lib/modules/*"))
    if with_driver:
        _build_module(root, built, kernel)
        _publish(list(built.glob("var/cache/apt/archives/*.deb")), root / "srv/debian")

    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", work / "id_ed25519")
    key = {"root/.ssh/authorized_keys": (work / "id_ed25519.pub").read_text()}
    for path, text in (FILES | key | {"etc/apt/sources.list": source(*COMPONENTS)}).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    _in_chroot(root, "systemctl", "enable", "systemd-networkd")
    run("mke2fs", "-q", "-t", "ext4", "-d", root, work / "disk", "4G", timeout=600)
    shutil.copy(root / f"boot/vmlinuz-{kernel}", cache / "kernel")
    shutil.copy(root / f"boot/initrd.img-{kernel}", cache / "initrd")
    shutil.copy(root / "etc/ssh/ssh_host_ed25519_key.pub", cache / "host_key.pub")
    for name in ("id_ed25519", "disk"):
        (work / name).replace(cache / name)


def image(with_driver):
    """The folder of its disk, kernel and keys."""
    require(os.geteuid() == 0, "root, to build a guest")
    for program in PROGRAMS:
        require(shutil.which(program), f"{program}, to run a guest (docs/testing.md lists the packages)")
    cache = FOLDER / ("guest" if with_driver else "plain-guest")
    cache.mkdir(parents=True, exist_ok=True)
    with turn("guest"):
        if not (cache / "disk").exists():
            with tempfile.TemporaryDirectory(dir=cache) as work:
                Path(work).chmod(0o755)  # apt downloads as a user of its own
                _build(Path(work), with_driver)
    return cache


class Guest(LabHost):
    def __init__(self, folder, cache, port):
        super().__init__(folder, "guest", "127.0.0.1")
        self.port = port
        shutil.copy(cache / "id_ed25519", folder)
        (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(cache / 'host_key.pub').read_text()}")
        options = {"HostName": self.address, "Port": port, "User": "root", "IdentityFile": folder / "id_ed25519"}
        options |= {"UserKnownHostsFile": folder / "known_hosts", "ConnectTimeout": 20}
        options |= {"KexAlgorithms": "curve25519-sha256"}
        (folder / "ssh_config").write_text("".join(f"{name} {value}\n" for name, value in options.items()))

    def ssh_data(self, user="root"):
        return super().ssh_data(user) | {"ssh_port": self.port}


@contextmanager
def guest(folder, with_driver=True):
    cache = image(with_driver)
    run("qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", cache / "disk", folder / "disk")
    host = Guest(folder, cache, *free_ports(1))
    options = {
        "-accel": "tcg",
        "-m": 2048,
        "-display": "none",
        "-kernel": cache / "kernel",
        "-initrd": cache / "initrd",
        "-append": "root=/dev/vda rw console=ttyS0 quiet mitigations=off systemd.default_timeout_start_sec=600",
        "-drive": f"file={folder}/disk,if=virtio,cache=unsafe",
        "-nic": f"user,model=virtio-net-pci,restrict=on,hostfwd=tcp:127.0.0.1:{host.port}-:22",
        "-device": "virtio-rng-pci",
        "-serial": f"file:{folder}/console",
    }
    argv = ["qemu-system-x86_64", "-nodefaults", *(str(word) for option in options.items() for word in option)]
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL) as qemu:
        try:
            eventually(lambda: qemu.poll() is not None or host.run("true", status=None).returncode == 0, 600)
            assert qemu.poll() is None, "QEMU has ended"
            yield host
        finally:
            qemu.kill()
            (folder / "disk").unlink()
