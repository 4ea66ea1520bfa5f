"""The driver's install with Debian's build of dnf and its versionlock, on a private root folder with empty packages."""

import os
import shutil

import pytest

from gpufleet.agent.actions.driver import apt_sources, dnf, install, packages
from gpufleet.agent.core import systemd
from gpufleet.agent.core.common import HostError
from gpufleet.agent.core.layout import Layout
from tests.support import require, run

pytestmark = pytest.mark.slow

VERSIONS = ("580.95.05", "590.48.01")
DRIVER = ("nvidia-open", "nvidia-driver", "nvidia-fabricmanager", "libnvidia-nscq")
SYSTEM = {"kernel-devel": "5.14.0", "kernel-headers": "5.14.0", "dkms": "3.1", "infiniband-diags": "54.0"}
SYSTEM |= {"python3-dnf-plugin-versionlock": "4.3", "libnvinfer10": "10.3.0", "libnvjpeg-12-4": "12.3.1"}
WRITTEN = ("RECORD", "NOUVEAU", "IB_UMAD", "UNITS")
SYSTEM |= {"cuda-runtime-13-0": "13.0.2"}
STREAM = """\
---
document: modulemd
version: 2
data:
  {{name: nvidia-driver, stream: {branch}-open, version: 1, context: c0, arch: x86_64, summary: s, description: d,
   license: {{module: [MIT]}}, artifacts: {{rpms: [{rpms}]}}}}
...
"""


def _publish(folder, names, streams=""):
    folder.mkdir()
    spec = "Name: all\nVersion: 1\nRelease: 1\nSummary: -\nLicense: MIT\n%description\n"
    for index, version in enumerate(dict.fromkeys(version for _, version in names)):
        text = spec
        for name in (name for name, own in names if own == version):
            needed = {"nvidia-open": f"= {version}", "cuda-runtime-13-0": "> 590"}.get(name)
            needs = f"Requires: nvidia-driver {needed}\n" * bool(needed)
            text += (
                f"%package -n {name}\nVersion: {version}\nSummary: -\n{needs}%description -n {name}\n%files -n {name}\n"
            )
        (folder / f"{index}.spec").write_text(text)
        run("rpmbuild", "-bb", "--define", f"_topdir {folder}", folder / f"{index}.spec")
    if streams:
        (folder / "modules.yaml").write_text(streams)
    run("createrepo_c", folder)


@pytest.fixture(params=["rhel9", "rhel10"])
def host(request, tmp_path, monkeypatch):
    require(os.geteuid() == 0 and all(map(shutil.which, ("dnf", "rpmbuild", "createrepo_c"))), "root, dnf and rpmbuild")
    root, name, mirror = tmp_path / "root", f"cuda-{request.param}", tmp_path / "mirror"
    streams = "".join(
        STREAM.format(branch=version[:3], rpms=", ".join(f"'{one}-0:{version}-1.x86_64'" for one in DRIVER))
        for version in (VERSIONS if request.param == "rhel9" else ())
    )
    _publish(mirror, [("nvlsm", "2025.06"), *((one, version) for one in DRIVER for version in VERSIONS)], streams)
    _publish(tmp_path / "system", SYSTEM.items())
    origin = f"file://{tmp_path}/origin/x86_64"
    (mirror / f"{name}.repo").write_text(f"[{name}-x86_64]\nbaseurl={origin}\ngpgcheck=0\ngpgkey={origin}/K.pub\n")
    files = {
        "etc/yum.repos.d/system.repo": f"[system]\nbaseurl=file://{tmp_path}/system\ngpgcheck=0\n",
        "etc/dnf/plugins/versionlock.conf": f"[main]\nenabled=1\nlocklist={root}/locks\n",
        "etc/dnf/dnf.conf": "[main]\nmodule_platform_id=platform:el9\n",
        "locks": "",
    }
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    plugins = [f"--setopt=pluginconfpath={root}/etc/dnf/plugins", "--disableplugin=*", "--enableplugin=versionlock"]
    options = {
        "dnf": [f"--installroot={root}", "--releasever=9", *plugins],
        "rpm": [f"--root={root}"],
    }

    def in_root(argv, *arguments, **others):
        if argv[0] == "modinfo":
            return in_root(["rpm", "--query", "--queryformat", "%{VERSION}", "nvidia-driver"])
        return real([argv[0], *options[argv[0]], *argv[1:]], 120) if argv[0] in options else ""

    def provide(branch):
        wanted = {"source": "nvidia", "distribution": request.param, "repository": f"file://{mirror}", "env": {}}
        wanted |= {"kernel": "5.14.0-1.x86_64", "modules": "open", "switches": "infiniband"}
        install.driver(Layout(str(tmp_path), "nobody"), wanted | dict.fromkeys(("branch", "least", "most"), branch))

    real = packages.run
    for module in (packages, install, systemd):
        monkeypatch.setattr(module, "run", in_root)
    for module, constant in ((dnf, "SOURCE"), (apt_sources, "SOURCE"), *((install, one) for one in WRITTEN)):
        monkeypatch.setattr(module, constant, root / getattr(module, constant).relative_to("/"))
    monkeypatch.setattr(install, "run_to_the_end", lambda: None)
    return provide, lambda command: in_root(command.split())


def test_it_checks_the_branch_first_and_moves_only_the_drivers_locks(host):
    provide, ask = host
    ask("dnf -y install libnvinfer10 libnvjpeg-12-4")
    ask("dnf versionlock add libnvinfer10 libnvjpeg-12-4")
    before, theirs = ask("rpm -qa"), set(ask("dnf -q versionlock list").split())
    with pytest.raises(HostError, match="no driver of branch 575, only 580, 590"):
        provide(575)
    assert (ask("rpm -qa"), dnf.SOURCE.exists(), install.RECORD.exists()) == (before, False, False)

    for version in VERSIONS:
        provide(int(version[:3]))
        locks = {line for line in ask("dnf -q versionlock list").split() if ":" in line}
        assert locks == theirs | {f"{name}-0:{version}-1.*" for name in DRIVER}
    assert "nvlsm" in ask("rpm -qa")

    ask("dnf -y install cuda-runtime-13-0")
    ask("dnf versionlock add cuda-runtime-13-0")
    before = [set(ask(command).split()) for command in ("rpm -qa", "dnf -q versionlock list")]
    with pytest.raises(HostError, match="cuda-runtime-13-0"):
        provide(580)
    assert [set(ask(command).split()) for command in ("rpm -qa", "dnf -q versionlock list")] == before
