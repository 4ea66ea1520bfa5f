"""The machine under test, as gpufleet sees it: an unmanaged `@local` with the Python that was named."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import pytest

from gpufleet.agent.core import common
from gpufleet.agent.probe.runtime import activated
from gpufleet.agent.trials.compute import only
from gpufleet.snapshot.host import Snapshot
from gpufleet.validation.deep import has_room
from gpufleet.validation.registry import load_checks
from tests.support import ROOT, run

SCRIPTS = Path(__file__).with_name("scripts")
# A driver without persistence may take over 25 s to start. The tests' own deadlines are the ones that count.
PATIENCE = 450
GATE_SECONDS = 40


def find_toolkit(python):
    """Left alone, torch would take the folder above the nvcc on the PATH, which is wrong where that is a link."""
    if named := os.environ.get("CUDA_HOME"):
        return named
    nvcc = common.which("nvcc")
    of_stack = Path(python).parent.parent / "cuda"
    homes = [of_stack, *([Path(nvcc).resolve().parents[1]] if nvcc else []), Path("/usr/local/cuda")]
    whole = (home for home in homes if all((home / name).exists() for name in ("bin/nvcc", "include/cuda_runtime.h")))
    return next(map(str, whole), None)


class Machine:
    def __init__(self, python, output):
        self.python, self.output = python, output
        toolkit = find_toolkit(python)
        self.environment = {"python": python} | ({"cuda_home": toolkit} if toolkit else {})
        self.runtime = {"python": python, "stack": None, "cuda_home": toolkit, "user": None}
        self._folder = tempfile.TemporaryDirectory(prefix="gpufleet-gpu-")
        self.folder = Path(self._folder.name)

    def close(self):
        self._folder.cleanup()

    def why_no_gpu(self):
        """nvidia-smi has a say too, so that a fault in our reading of the driver does not end the run."""
        with suppress(OSError, subprocess.TimeoutExpired):
            if "GPU 0:" in run("nvidia-smi", "-L", timeout=GATE_SECONDS, status=None).stdout:
                return None
        try:
            driver = self.snapshot(seconds=GATE_SECONDS).driver
        except (AssertionError, subprocess.TimeoutExpired) as error:
            return f"nvidia-smi lists none, and gpufleet's probe failed: {error}"
        return None if driver.gpus else driver.error or "the driver lists none"

    def _in_workspace(self, host, *arguments, timeout=PATIENCE + 5, **options):
        (self.folder / "inventory.py").write_text(f"hosts = {[('@local', {'managed': False} | host)]!r}\n")
        return run(sys.executable, *arguments, cwd=self.folder, timeout=timeout, **options)

    def snapshot(self, host=None, seconds=PATIENCE):
        done = self._in_workspace(host or {}, SCRIPTS / "probe.py", seconds, timeout=seconds + 5)
        return Snapshot.model_validate_json(done.stdout)

    def validate(self, *options, task="validate", **host):
        words = ("--inventory", "inventory.py", "--format", "json", "--timeout", 60)
        done = self._in_workspace(host, "-m", "gpufleet", task, *words, *options, status=None)
        assert done.stdout, done.text
        return json.loads(done.stdout)["findings"]

    def survey(self):
        done = run(sys.executable, "-m", "gpufleet", "survey", "@local", "--format=json", cwd="/", status=None)
        assert done.stdout, done.text
        return json.loads(done.stdout)["hosts"]["@local"]

    def one_check(self, check, *options, **host):
        """Its findings as lines. The others are ignored, so they make no call and their failures hide nothing."""
        others = sorted(load_checks(ROOT).keys() - {check, "host.reachable"})
        return [line(one) for one in self.validate("--only", check, *options, **host, ignore_checks=others)]

    @cached_property
    def _torch(self):
        done = run(self.python, SCRIPTS / "facts.py", env=activated(self.python, None), timeout=PATIENCE, status=None)
        return done.text.strip() if done.returncode else json.loads(done.stdout.splitlines()[-1])

    def torch(self):
        """What scripts/facts.py tells. It fails the test if this Python cannot use a GPU."""
        if isinstance(self._torch, str):
            cause = "".join(self._torch.splitlines()[-1:]) or "it crashed"
            fix = "Name a Python whose torch suits the driver, with --python."
            pytest.fail(f"{self.python} cannot use a GPU: {cause}\n  fix: {fix}", pytrace=False)
        return self._torch

    def gpus(self):
        """Those with room for a test."""
        driver = self.snapshot().driver
        gpus = list(filter(has_room, driver.gpus))
        assert gpus, f"no GPU has room for a test: {driver}"
        return gpus

    def gpu(self):
        """The emptiest. Of like ones it is the last, so that taking GPU 0 by mistake shows."""
        return max(self.gpus(), key=lambda gpu: (gpu.free_mib // 1024, gpu.index))

    @contextmanager
    def holding(self, gpu, *arguments):
        """scripts/hold.py runs on that GPU meanwhile. Yields what it has told."""
        argv = [self.python, SCRIPTS / "hold.py", *map(str, arguments)]
        env = activated(self.python, None) | only([gpu.uuid]) | {"HF_HUB_OFFLINE": "1"}
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, text=True) as process:
            told = next((text for text in process.stdout if text.startswith("holding ")), None)
            assert told, "it ended before it held the GPU: see its output below"
            yield json.loads(told.removeprefix("holding "))


def line(finding):
    return f"{finding['status']} {finding['check']}: {finding['message']}"
