"""A real process on a GPU: where it runs, and how much memory it takes."""

import json

import pytest

from gpufleet.plan.build import make_plan
from gpufleet.services.memory import HEADROOM_MIB
from tests.fakes import fleet_of
from tests.gpu import smi

HELD_MIB = 256
TOKENS = 4096
# 1.4 GiB of weights, and 384 MiB of KV cache.
LLAMA = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 12, "num_attention_heads": 16}
SMALL_LLAMA = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}
# torch counts as allocated the workspaces of cuBLAS, 32 MiB each on Hopper, and up to 1 MiB after each tensor.
WORKSPACES_MIB = 128


def as_worker(gpu, held, model="org/model"):
    """An inventory in which the process is a service that gpufleet did not deploy."""
    worker = {"name": "held", "model": model, "port": held["port"], "gpus": [gpu.index], "cache_tokens": TOKENS}
    return {"fastchat_controller": {}, "fastchat_workers": [worker]}


def taken_mib(before, snapshot, held):
    """By the driver's count for the process or, where that has none, by how much fuller the GPU is."""
    (gpu,) = [gpu for gpu in snapshot.driver.gpus if gpu.uuid == before.uuid]
    own = [process.mib for process in gpu.processes or [] if process.pid == held["pid"] and process.mib]
    return own[0] if own else gpu.used_mib - before.used_mib


@pytest.mark.seconds(75)
def test_a_process_is_traced_to_its_gpu(machine, note):
    machine.torch()
    gpu = machine.gpu()
    with machine.holding(gpu, HELD_MIB) as held:
        snapshot, theirs = machine.snapshot(), smi.processes(gpu.uuid)
        beside = taken_mib(gpu, snapshot, held) - held["reserved"]
        said, surveyed = machine.one_check("gpu.ids", **as_worker(gpu, held)), machine.survey()
    note("a CUDA context with cuBLAS", f"{beside} MiB")
    assert 0 < beside < HEADROOM_MIB
    note("traced", "; ".join(said))
    (environment,) = [one for one in surveyed["environments"] if held["pid"] in one["pids"]]
    note("survey", f"{surveyed['gpus'][gpu.index]}; {environment}")
    assert (environment["torch"], environment["suits"]) == (machine.torch()["version"], True)
    ours = {process.pid: process.mib for process in snapshot.driver.gpus[gpu.index].processes or []}
    if held["pid"] not in theirs | ours:  # as in most containers
        assert not [line for line in said if line.startswith("fail")]
        pytest.skip("the GPU's memory grew, but here not even nvidia-smi knows the process by its pid")
    assert said == [f"pass gpu.ids: held: pid {held['pid']} is on GPU {gpu.index}"]
    holders = {one["pid"]: one["python"] for one in surveyed["gpus"][gpu.index]["processes"]}
    assert holders[held["pid"]] == environment["python"]
    if theirs.get(held["pid"]):
        assert ours[held["pid"]] == pytest.approx(theirs[held["pid"]], abs=2)


@pytest.mark.seconds(100)
def test_the_estimate_covers_what_a_model_really_takes(machine, note, pytestconfig):
    if "transformers" not in machine.torch()["packages"]:
        pytest.skip(f"{machine.python} has no transformers")
    gpu, folder = machine.gpu(), machine.folder / "llama"
    shape = SMALL_LLAMA | {"vocab_size": 256} if pytestconfig.getoption("--on-cpus") else LLAMA
    with machine.holding(gpu, folder, json.dumps(shape | {"max_position_embeddings": TOKENS}), TOKENS) as held:
        host = {"managed": False} | as_worker(gpu, held, str(folder))
        snapshot = machine.snapshot(host)
    services = make_plan(fleet_of({"@local": host}), {"@local": snapshot})["@local"].services
    (worker,) = [service for service in services if service.name == "held"]
    need = worker.spec.memory_need(worker, [gpu])
    # torch gives back what it has reserved but not allocated, before it runs out.
    real = taken_mib(gpu, snapshot, held) - held["reserved"] + held["peak"]
    note("memory estimate", f"{need.mib[0]} MiB ({need.parts})")
    note("memory in use", f"{real} MiB at the peak; {held['allocated']} MiB stay allocated")
    assert not need.unknown
    assert -2 <= held["allocated"] - (need.mib[0] - HEADROOM_MIB) <= WORKSPACES_MIB, "weights and KV cache differ"
    assert held["peak"] < real <= need.mib[0]
