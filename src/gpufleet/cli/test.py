"""test."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

from gpufleet.agent.core.common import which
from gpufleet.errors import UsageError
from gpufleet.resources import BUNDLED


def _on_gpus(python: str, output: str) -> list[str]:
    found = which(os.path.expanduser(python))
    if found is None:
        raise UsageError(f"there is no program {python}\n  fix: Name a Python that has torch, with --python.")
    folder = Path(output).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make {folder}: {error.strerror}\n  fix: Choose another --output.") from None
    # Links are not followed: a virtual environment's Python is one, and finds its packages by its own path.
    ours = [f"--python={Path(found).absolute()}", f"--output={folder}"]
    # A PYTHONPATH that is meant for torch may hold plugins. The clone may be read-only.
    plugins = ["--disable-plugin-autoload", "-p", "xdist", "-p", "no:cacheprovider"]
    return ["tests/gpu", *ours, *plugins, f"--junitxml={folder}/results.xml", "--verbose", "--tb=short"]


def test(quick: bool, slow: bool, gpu: bool, python: str | None, output: str | None) -> int:
    if not (BUNDLED / "tests").is_dir() or find_spec("pytest") is None:
        raise UsageError("the tests come with a clone of gpufleet\n  fix: Run ./run test there.")
    if gpu and (quick or slow):
        raise UsageError("--gpu runs tests of its own\n  fix: Leave out --quick and --slow.")
    if not gpu and (python or output):
        raise UsageError("--python and --output are for the tests on a GPU\n  fix: Add --gpu, or leave them out.")
    if gpu:
        options = _on_gpus(python or "python3", output or "gpu-results")
    else:
        options = (["-m", "not lab and not stack"] if quick else []) + (["--slow"] if slow else [])
        # tests/conftest.py makes the groups. Many tests wait more than they compute.
        options += ["--numprocesses=3", "--dist=loadgroup", "--no-loadscope-reorder"]
    os.chdir(BUNDLED)
    os.execv(sys.executable, [sys.executable, "-m", "pytest", *options])
