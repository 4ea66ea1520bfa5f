"""What a stack's torch is started with in a deep trial. The stack here is a Python with a `torch` that tells."""

import json
import os
import re
import resource
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from gpufleet.agent.probe.runtime import UNIT_LIMITS
from tests.support import ROOT, run

PYTHON = "/usr/bin/python3" if os.geteuid() == 0 else sys.executable  # root's own may be closed to others
TELLS = """\
import os, resource
limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_NOFILE)]
raise ImportError(*limits, os.environ.get("LD_LIBRARY_PATH"))
"""
TRIAL = """\
import json, resource, sys
from gpufleet.agent.trials.collective import within_host
for kind in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_NOFILE):
    resource.setrlimit(kind, (512, resource.getrlimit(kind)[1]))
print(json.dumps(within_host(json.loads(sys.argv[1]), sys.argv[3:], int(sys.argv[2]))["ranks"]))
"""


@pytest.fixture
def ranks():
    stack = Path(tempfile.mkdtemp())
    stack.chmod(0o755)
    run(PYTHON, "-m", "venv", "--without-pip", stack)

    def with_torch(source, manager="supervisor", uuids=("GPU-a",), seconds=60):
        next(stack.glob("lib/*/site-packages")).joinpath("torch.py").write_text(source)
        runtime = {"python": f"{stack}/bin/python", "stack": str(stack), "accelerator": "cuda", "user": None}
        words = (json.dumps(runtime | {"manager": manager}), seconds, *uuids)
        return json.loads(run(sys.executable, "-c", TRIAL, *words, env={"LD_LIBRARY_PATH": "/nvidia/lib64"}).stdout)

    yield with_torch
    shutil.rmtree(stack)


def test_under_supervisord_it_has_the_logins_limits_and_library_path(ranks):
    assert ranks(TELLS)[0]["fault"] == "ImportError: (512, 512, '/nvidia/lib64')"


def test_under_systemd_it_has_the_units_limits_as_far_as_the_machine_allows(ranks):
    def most(flag, kind):
        allowed = run("prlimit", f"--{flag}={UNIT_LIMITS[kind]}", "true", status=None).returncode == 0
        return UNIT_LIMITS[kind] if allowed else resource.getrlimit(kind)[1]

    wanted = (most("memlock", resource.RLIMIT_MEMLOCK), most("nofile", resource.RLIMIT_NOFILE), None)
    assert ranks(TELLS, "systemd")[0]["fault"] == f"ImportError: {wanted}"


def test_the_limits_are_those_of_the_units():
    unit = (ROOT / "src/gpufleet/services/templates/systemd.service.j2").read_text()
    assert {
        getattr(resource, f"RLIMIT_{name}"): resource.RLIM_INFINITY if value == "infinity" else int(value)
        for name, value in re.findall(r"(?m)^Limit(\w+)=(\w+)$", unit)
    } == UNIT_LIMITS


def test_a_rank_that_crashes_ends_the_wait_of_the_others(ranks):
    crash = "import os, time\ntry: os.mkdir('first')\nexcept OSError: os.kill(os.getpid(), 7)\ntime.sleep(600)"
    found = ranks(crash, uuids=("GPU-a", "GPU-b"), seconds=600)
    assert sorted((rank["stuck"], rank["fault"]) for rank in found) == [
        (False, "its process ended: Bus error"),
        (True, "no result within 590 s"),
    ]


def test_ranks_that_hang_are_reported_in_time(ranks):
    stuck = {"stage": "start", "fault": "no result within 1 s", "stuck": True}
    assert ranks("import time; time.sleep(600)", uuids=("GPU-a", "GPU-b"), seconds=11) == [stuck] * 2


def test_of_an_error_of_nccl_the_cause_is_kept(ranks):
    error = "NCCL error in: NCCLUtils.cpp:94, unhandled system error\nncclSystemError: ...\nLast error:\nNo space left"
    assert ranks(f"raise RuntimeError({error!r})")[0]["fault"] == "RuntimeError: No space left"
