"""The dnf path, by the commands that it runs. test_real_dnf.py runs them."""

import pytest

from gpufleet.agent.actions.driver import dnf, install, packages
from gpufleet.agent.core import systemd
from gpufleet.agent.core.common import HostError
from gpufleet.agent.core.layout import Layout

VERSION = "580.95.05"
INSTALL = "dnf -y install --allowerasing"
PARTS = "kmod-nvidia-open-dkms nvidia-driver nvidia-fabricmanager"
ANSWERS = {
    "dnf -q versionlock list": "nvidia-driver-3:535.54.03-1.el9.*\nlibnvinfer10-0:10.3.0.26-1.*\n",
    "modinfo --field=version nvidia": f"{VERSION}\n",
    "rpm": "".join(f"{name} {VERSION}\n" for name in PARTS.split()) + "bash 5.1\nnvidia-container-toolkit 1.17\n",
}


@pytest.fixture
def commands_of(tmp_path, monkeypatch):
    def commands_of(distribution, answers=ANSWERS, **changes):
        commands = []

        def run(argv, *arguments, **options):
            commands.append(" ".join(word for word in argv if not word.startswith("--setopt")))
            if "repoquery" in argv:
                return "" if argv[-1] == "dkms" else f"version {VERSION}\n"
            return next((text for start, text in answers.items() if commands[-1].startswith(start)), "")

        for module in (packages, install, systemd):
            monkeypatch.setattr(module, "run", run)
        for module, name in ((dnf, "SOURCE"), (install, "RECORD"), (install, "NOUVEAU"), (systemd, "UNITS")):
            monkeypatch.setattr(module, name, tmp_path / name)
        monkeypatch.setattr(install, "run_to_the_end", lambda: None)
        monkeypatch.setattr(install.shutil, "which", lambda name: name)
        monkeypatch.setattr(install.apt_sources, "SOURCE", tmp_path / "absent")
        wanted = {
            "distribution": distribution,
            "repository": f"file://{tmp_path}/mirror",
            "kernel": "5.14.0-1.el9.x86_64",
        }
        wanted |= {"source": "nvidia", "branch": 580, "least": 580, "most": 580, "modules": "open", "switches": None}
        wanted |= {"env": {}} | changes
        install.driver(Layout(str(tmp_path), "nobody"), wanted)
        return [one for one in commands if not one.startswith(("rpm", "modinfo", "dnf -q"))]

    return commands_of


def test_rhel_9_with_nvswitch(commands_of):
    release = "dnf versionlock delete nvidia-driver-3:535.54.03-1.el9.*"
    assert commands_of("rhel9", switches="pci") == [
        "dnf clean expire-cache",
        f"{INSTALL} python3-dnf-plugin-versionlock",
        release,
        f"{INSTALL} kernel-devel-5.14.0-1.el9.x86_64 kernel-headers",
        f"{INSTALL} epel-release",
        "dnf -y module reset nvidia-driver",
        "dnf -y module enable nvidia-driver:580-open",
        f"{INSTALL} nvidia-open-580.*",
        f"{INSTALL} nvidia-fabricmanager-{VERSION} libnvidia-nscq-{VERSION}",
        "systemctl enable nvidia-fabricmanager.service",
        release,
        f"dnf versionlock add {PARTS}",
        "dracut --force",
        "systemctl enable nvidia-persistence-mode.service",
    ]


def test_proprietary_modules_on_rhel_8(commands_of):
    commands = commands_of("rhel8", modules="proprietary")
    assert {"dnf -y module enable nvidia-driver:580-dkms", f"{INSTALL} cuda-drivers-580.*"} <= set(commands)
    assert not [one for one in commands if "install" in one and "fabric" in one]


def test_rhel_10_has_no_streams(commands_of):
    commands = commands_of("rhel10")
    assert commands.index("dnf -y versionlock add *nvidia*580*") + 1 == commands.index(f"{INSTALL} nvidia-open-580.*")
    assert not [one for one in commands if " module " in one]


def test_a_module_that_was_not_built_leaves_the_install_unfinished(commands_of, tmp_path):
    with pytest.raises(HostError, match="no module of branch 580 was built"):
        commands_of("rhel9", answers={})
    assert '"installing"' in (tmp_path / "RECORD").read_text()
