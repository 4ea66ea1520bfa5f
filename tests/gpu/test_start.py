"""The launcher that makes every service wait for its GPUs, on the real libcuda."""

import json
import sys

import pytest

from gpufleet.services.launchers import await_gpus
from tests.support import run

ABSENT = "GPU-00000000-0000-4000-8000-999999999999"


def start(uuid, seconds, **options):
    words = ("--seconds", seconds, "--cuda", 11, "--gpus", uuid, "--ids", 7, "--", "/usr/bin/printenv", await_gpus.IDS)
    return run(sys.executable, await_gpus.__file__, *words, **options)


@pytest.mark.seconds(65)
def test_a_service_starts_on_its_own_gpu_and_on_no_other(machine):
    gpu = machine.gpu()
    told = json.loads(start(gpu.uuid, 30).stdout.splitlines()[-1])
    has_mig = any(one.mig for one in machine.snapshot().driver.gpus)  # CUDA then numbers them otherwise
    assert list(told) == ["7"] and (has_mig or told["7"] == gpu.index)
    assert "CUDA did not start on the service's GPUs" in start(ABSENT, 1, status=1).stderr
