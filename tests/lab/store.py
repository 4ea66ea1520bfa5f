"""What the lab's tests share, also between processes and runs: the downloads, and an installed cu130 and vLLM."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from gpufleet.agent.core import records
from gpufleet.agent.core.disk import swap_link, write_text
from gpufleet.plan.model import StackPlan
from gpufleet.snapshot.stacks import Build
from gpufleet.stacks.lock import load_locks
from tests.lab.hosts import lab
from tests.lab.operator import BUILD_SECONDS, Operator
from tests.lab.stacks import SERVING
from tests.support import ROOT, run, turn

# On the disk of the lab's hosts, since they get hard links.
FOLDER = Path(os.environ.get("GPUFLEET_TEST_STORE", "/var/cache/gpufleet-tests"))
SHARED_PARTS = ("gpufleet.json", "stacks", "cache")
PYTHON_38 = """\
import asyncio, os, pathlib, sys, rattler

async def main(prefix):
    cache = prefix.with_name("conda-cache")
    gateway, machine = rattler.Gateway(cache_dir=cache), rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], ["python=3.8"], gateway=gateway, virtual_packages=machine)
    await rattler.install(records, prefix, cache_dir=cache, show_progress=False)

asyncio.run(main(pathlib.Path(sys.argv[1])))
os._exit(0)
"""


class Store:
    def __init__(self):
        self.bundle, self.prefix, self.log = FOLDER / "bundle", FOLDER / "prefix", FOLDER / "install.log"
        self.bundle.mkdir(parents=True, exist_ok=True)

    def give_python_38(self, *hosts):
        """As their python3, which the agent then runs on. Hosts see this machine's disk."""
        python = FOLDER / "python3.8/bin/python3"
        with turn("python"):
            if not (python.parents[1] / "whole").exists():
                run(sys.executable, "-c", PYTHON_38, python.parents[1], timeout=900)
                (python.parents[1] / "whole").touch()
        for host in hosts:
            host.sh(f"mkdir -p /usr/local/bin && ln -s {python} /usr/local/bin/python3")
            assert host.sh("python3 -V").startswith("Python 3.8.")

    def _install(self):
        """For real, through sudo, on a host that has no route out and no compiler."""
        shutil.rmtree(self.prefix, ignore_errors=True)
        self.prefix.mkdir()
        with lab(1) as (host,), tempfile.TemporaryDirectory() as folder:
            site = Operator(Path(folder))
            entry = host.ssh_data("ops") | {"_sudo": True, "device": "cpu", "bundle": str(self.bundle)}
            site.workspace.write({"h": SERVING | entry})  # for its models, since each gathering verifies it all
            site.gather()
            site.workspace.write({"h": entry})
            output = site.pyinfra("stack", timeout=BUILD_SECONDS).text
            for name in SHARED_PARTS:
                (host.opt / "gpufleet" / name).rename(self.prefix / name)
        self.log.write_text(output)

    def give_stack(self, *hosts, on_gpus=False):
        """Hard links to cu130 as a CPU host has it, and to its packages. So replace such a file, and never edit it.

        With `on_gpus`, it has the id that a host with GPUs and no ops gives it.
        """
        with turn("stack"):
            if not self.log.exists():
                self._install()
        for host in hosts:
            (host.opt / "gpufleet").mkdir(mode=0o755)
            run("cp", "-al", *(self.prefix / name for name in SHARED_PARTS), host.opt / "gpufleet", timeout=600)
            if on_gpus:
                _rename_for_gpus(next(host.opt.glob("gpufleet/stacks/cu130-*")), load_locks(ROOT)["cu130"])

    def add_stack_for_gpus(self, host):
        """Beside the cu130 that it has for its CPU."""
        (stack,) = self.prefix.glob("stacks/cu130-*")
        draft = host.opt / "gpufleet/stacks/draft"
        draft.mkdir()
        run("cp", "-al", stack, draft, timeout=600)
        folder = _rename_for_gpus(draft / stack.name, load_locks(ROOT)["cu130"])
        folder.rename(draft.with_name(folder.name))
        draft.rmdir()

    def _install_vllm(self, name):
        """For real, too. The host's cache starts as links to the bundle, which spares 4 GB of disk."""
        prefix = FOLDER / name
        with lab(1) as (host,), tempfile.TemporaryDirectory() as folder:
            site, there = Operator(Path(folder)), host.opt / "gpufleet"
            site.workspace.write({"h": host.ssh_data() | {"device": "cpu", "bundle": str(self.bundle), "stack": name}})
            site.gather()
            (there / "cache/files").mkdir(parents=True)
            (there / "gpufleet.json").write_text(records.MARKER.text({"created_users": []}))
            files = [self.bundle / "files" / package.sha256 for package in load_locks(ROOT)[name].packages]
            run("cp", "-al", *files, there / "cache/files")
            site.pyinfra("stack", timeout=BUILD_SECONDS)
            draft = Path(tempfile.mkdtemp(dir=host.opt))
            for part in SHARED_PARTS:
                (there / part).rename(draft / part)
            draft.rename(prefix)

    def vllm(self, name="vllm-cu130"):
        """The folder of that stack, as a CPU host has it."""
        with turn(name):
            if not (FOLDER / name).exists():
                self._install_vllm(name)
        return next((FOLDER / name / "stacks").iterdir())

    def give_vllm(self, *hosts, on_gpus=False, name="vllm-cu130"):
        """Hard links to vLLM's stack, beside any that they have. A host with GPUs has the same files by another id."""
        stack = self.vllm(name)
        for host in hosts:
            prefix = host.opt / "gpufleet"
            prefix.mkdir(mode=0o755, exist_ok=True)
            run("cp", "-aln", *(FOLDER / name / part for part in SHARED_PARTS), prefix, timeout=600)
            if on_gpus:
                _rename_for_gpus(prefix / "stacks" / stack.name, load_locks(ROOT)[name])


def _rename_for_gpus(folder, lock):
    build = Build(accelerator="cuda", ops=[], architectures=[], cpu_type=None)
    old, new = folder.name, StackPlan(lock, build).id
    folder = folder.rename(folder.with_name(new))
    for path in [*folder.glob("cuda/*/*")]:
        if path.is_symlink():
            swap_link(path, os.readlink(path).replace(old, new))
        elif path.parent.name == "bin":
            write_text(path, path.read_text().replace(old, new), 0o755)
    record = json.loads((folder / "stack.json").read_text())
    write_text(folder / "stack.json", json.dumps(record | {"id": new, "build": build.to_json()}))
    return folder
