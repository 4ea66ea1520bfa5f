"""validate --deep, in two runs, so that no other failure keeps the extension from being built."""

import inspect
import json

import pytest

from gpufleet.agent.probe.runtime import activated
from gpufleet.agent.scripts import extension
from gpufleet.agent.trials.compute import only
from tests.gpu.machine import PATIENCE, line
from tests.support import run

BUILD = "extensions.build"


def fused_adam_gap(machine):
    script = f"{inspect.getsource(extension)}\nimport torch\nprint(_adam_gap(torch, 'fused_adam', 'cuda'))"
    caches = dict.fromkeys(("TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR"), str(machine.folder))
    env = activated(machine.python, machine.runtime["cuda_home"]) | only([machine.gpu().uuid]) | caches
    return float(run(machine.python, "-c", script, env=env, cwd=machine.folder, timeout=PATIENCE).stdout.split()[-1])


@pytest.mark.seconds(150)
def test_a_deep_validation_finds_no_fault(machine, note):
    machine.torch()
    # A conflict among this Python's packages says nothing of the machine, and every check of torch rests on that one.
    found = machine.validate("--deep", **machine.environment, ignore_checks=["stack.packages", BUILD])
    (machine.output / "validate.json").write_text(json.dumps(found, indent=1))
    for finding in (one for one in found if one["status"] in ("warn", "unknown")):
        note("validate", line(finding))
    failures = [f"{line(one)}\n  fix: {one['fix']}" for one in found if one["status"] == "fail"]
    assert not failures, "\n".join(failures)
    assert {"gpu.arch", "gpu.compute"} <= {one["check"] for one in found if one["status"] == "pass"}


@pytest.mark.seconds(PATIENCE)
def test_a_cuda_extension_builds_and_runs_and_so_does_fused_adam(machine, note):
    has_deepspeed = "deepspeed" in machine.torch()["packages"]
    said = "\n".join(machine.one_check(BUILD, "--deep", **machine.environment))
    note("extension", said)
    if said.endswith("there is no nvcc"):
        pytest.skip("there is no nvcc: put one on the PATH, or set CUDA_HOME")
    assert said.startswith("pass"), said
    if has_deepspeed and "fused_adam" not in said:  # the check takes a prebuilt cpu_adam rather than compile
        gap = fused_adam_gap(machine)
        note("fused_adam", f"within {gap:.0e} of torch")
        assert gap <= extension.TOLERANCE
