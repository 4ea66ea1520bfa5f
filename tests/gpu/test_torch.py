"""What gpufleet learns without starting torch, against what torch then says."""

import re

import pytest


@pytest.mark.seconds(70)
def test_torch_has_the_gpus_and_the_code_that_we_read(machine, note):
    torch = machine.torch()
    note("torch", f"{torch['version']} for CUDA {torch['cuda']}, with {torch['packages']}")
    snapshot = machine.snapshot(machine.environment)
    ours = snapshot.runtime.torch
    assert ours, snapshot.errors
    assert (ours.version, ours.cuda) == (torch["version"], torch["cuda"])
    assert ours.code, "its architectures could not be read from its files"
    binary = {divmod(int(number), 10) for number in re.findall(r"sm_(\d+)", " ".join(torch["architectures"]))}
    assert set(ours.code.binary) == binary
    if any(gpu.mig for gpu in snapshot.driver.gpus):
        pytest.skip("beside MIG, CUDA does not list the GPUs as NVML does")
    assert [list(gpu.capability) for gpu in snapshot.driver.gpus] == [gpu["capability"] for gpu in torch["gpus"]]
    for gpu, theirs in zip(snapshot.driver.gpus, torch["gpus"], strict=True):
        assert gpu.uuid.endswith(theirs["uuid"]), "CUDA numbers the GPUs otherwise than NVML"
