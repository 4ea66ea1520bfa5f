"""What the plan decides for vLLM. tests/lab/test_vllm_config.py puts the same command lines to vLLM itself."""

import re

import pytest

from gpufleet.agent.trials.readiness import _excerpt
from gpufleet.fleet.fleet import InventoryError
from gpufleet.snapshot.hardware import GpuProcess
from gpufleet.snapshot.models import NOT_TOLD
from tests.fakes import FakeFleet, driver, flag, fleet_of, plan_of, sized
from tests.support import http_server

CHAT = {"kind": "vllm", "name": "chat", "model": "org/model"}
# Llama 3.1 8B: 15 GiB of weights, and 128 KiB of cache for each token.
LLAMA = {"parameters": 8_030_261_248, "kv_heads": 8, "cached_values": 65536, "context": 131072, "task": "generate"}
V100 = {"capability": (7, 0), "total_mib": 32768}


def planned(*changes, model=(), gpus=None, host=(), **snapshot):
    data = {"serve": [CHAT | change for change in changes or [{}]], **dict(host)}
    snapshot = {"models": sized(**LLAMA | dict(model)), "driver": gpus or driver((0,) * 8)} | snapshot
    return plan_of(data, **snapshot)


def said(problems):
    return "\n".join(f"{one.check}: {one.message}\n{one.fix}" for one in problems)


def bound_mib(service):
    return float(flag(service, "--gpu-memory-utilization")) * service.gpus[0].capacity_mib


def need_gib(*changes, **options):
    service = planned(*changes, gpus=options.pop("gpus", driver((0,) * 16)), **options).services[0]
    return service.spec.memory_need(service, service.gpus).mib[0] / 1024


@pytest.mark.parametrize(
    ("gpus", "stack"),
    [
        (driver(), "vllm-cu130"),
        (driver(capability=(7, 5)), "vllm-cu130"),
        (driver(version="570.86.15"), "vllm-cu128"),
        (driver(version="535.183.01", capability=(9, 0)), "vllm-cu128"),
        (driver(**V100), "vllm-cu128"),
    ],
)
def test_it_gets_the_newest_stack_that_suits_the_driver_and_the_gpus(gpus, stack):
    plan = planned(gpus=gpus)
    assert not plan.problems
    assert [one.lock.name for one in plan.stacks.values()] == [stack]


@pytest.mark.parametrize(
    ("snapshot", "words"),
    [
        ({"glibc": "2.28"}, "needs glibc 2.31, and the host has 2.28"),
        ({"gpus": driver(version="515.105.01")}, "vllm-cu128 needs driver 525"),
        ({"gpus": driver(capability=(6, 1))}, "is not compiled for GPU 0"),
    ],
)
def test_a_host_that_no_stack_suits_is_told_why(snapshot, words):
    assert words in said(planned(**snapshot).problems)


def test_the_cpu_is_refused_unless_a_plugin_may_bring_kernels():
    assert "kernels only for GPUs" in said(planned(host={"device": "cpu"}).problems)
    plan = planned({"env": {"PYTHONPATH": "/plugin"}}, host={"device": "cpu"})
    assert not plan.problems
    assert "a plugin on PYTHONPATH must bring them" in said(plan.notes)
    assert plan.services[0].process.env["CUDA_VISIBLE_DEVICES"] == "-1"


@pytest.mark.parametrize(
    "args",
    [
        *("-tp 2", "-tp=2", "-t 2", "--tensor_parallel_size 2", "--tensor-parallel=2", "-pp 2", "-dp 2", "-dpl 2"),
        *("-n2", "-r 1", "--nnodes 2", "--node_rank=1", "--master-addr a", "--master_port 1", "--headless"),
        *("--distributed-executor-backend ray", "--config a.yaml", "--config=a.yaml", "--conf a.yaml", "--model x"),
        *("--served_model_name a", "--api-key k", "--host 0.0.0.0", "--port 1", "--uds /s", "--grpc", "--device-ids 0"),
        *("--disable-log-stats", "--ssl-certfile c", "--runner pooling"),
    ],
)
def test_args_may_not_undo_what_gpufleet_decides(args):
    with pytest.raises(InventoryError, match=r"serve\[0\].args: gpufleet decides -"):
        fleet_of({"h": {"serve": [CHAT | {"args": ["--enforce-eager", *args.split()]}]}})


@pytest.mark.parametrize(
    "args", ["--config-format hf", "--model-impl vllm", "-O2", "-cc.mode=0", "-q fp8", "-dcp 1", "--max-model-len -1"]
)
def test_flags_that_only_look_like_those_are_passed_on(args):
    assert planned({"args": args.split()}).services[0].process.command[-len(args.split()) :] == args.split()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"env": {"VLLM_API_KEY": "k"}}, "Use api_key"),
        ({"env": {"VLLM_USE_RUST_FRONTEND": "1"}}, "replace gpufleet's key"),
        *(({"args": ["--max-model-len", text]}, "a count above 0") for text in ("0", "1.5K", "long", "9" * 400)),
        *(({"args": ["--gpu_memory_utilization", text]}, "from 0.001 to 1") for text in ("1.5", "0", "nan", "")),
    ],
)
def test_other_bad_settings_are_errors_of_the_inventory(change, words):
    with pytest.raises(InventoryError, match=words):
        fleet_of({"h": {"serve": [CHAT | change]}})


def test_its_gpus_are_its_ranks():
    service = planned({"gpus": [5, 2]}).services[0]
    assert flag(service, "--tensor-parallel-size") == "2"
    assert service.process.env["CUDA_VISIBLE_DEVICES"] == f"GPU-{5:036},GPU-{2:036}"
    older = planned({"gpus": [5, 2], "stack": "vllm-cu128"}).services[0]  # it takes no UUIDs
    assert (older.process.env["CUDA_VISIBLE_DEVICES"], flag(older, "--ids")) == ("5,2", "5,2")


@pytest.mark.parametrize(
    ("count", "model", "words"),
    [
        (3, {}, "32 attention heads cannot be split over 3 GPUs\nGive it 1 or 2 or 4 or 8 or 16 GPUs"),
        (4, {"heads": 40, "kv_heads": 10}, "10 KV heads cannot be split over 4 GPUs"),
        (8, {"kv_heads": 2}, ""),
    ],
)
def test_heads_must_divide(count, model, words):
    found = said(planned({"gpu_count": count}, model=model).problems)
    assert words in found
    assert bool(found) == bool(words)


LONG = ["--max-model-len", "128K"]


@pytest.mark.parametrize(
    ("change", "model", "weights", "cache"),
    [
        ({}, {}, 14.96, 0.5),
        ({"args": LONG}, {}, 14.96, 16),
        ({"cache_tokens": 65536}, {}, 14.96, 8),
        ({"args": [*LONG, "--kv-cache-dtype=fp8"]}, {}, 14.96, 8),
        ({"args": ["--dtype", "float32"]}, {}, 29.92, 1),
        ({"args": ["--kv-cache-memory-bytes", "4G"]}, {}, 14.96, 4),
        ({"args": ["-q", "fp8"]}, {}, 7.48, 0.5),
        ({"args": ["--cpu-offload-gb", "10"]}, {}, 4.96, 0.5),
        ({}, {"parameters": 2**29, "packed": 2**32, "quantization": "compressed-tensors"}, 5, 0.5),
        ({"args": LONG, "gpu_count": 8}, {}, 1.87, 2),
        ({"args": LONG, "gpu_count": 16}, {}, 0.93, 2),  # two ranks have each KV head
        ({"args": LONG, "gpu_count": 8}, {"latent_values": 16384}, 1.87, 4),  # every rank has the latents
        ({"args": LONG}, {"window": 4096, "windowed_values": 32768}, 14.96, 8.25),
    ],
)
def test_the_estimate_counts_as_vllm_stores(change, model, weights, cache):
    assert need_gib(change, model=model) == pytest.approx(weights + cache + 3, abs=0.01)


def test_a_model_that_overflows_float16_counts_as_float32_where_there_is_no_bfloat16():
    gemma = {"family": "gemma2", "parameters": 2**30}
    assert (need_gib(model=gemma), need_gib(model=gemma, gpus=driver(**V100))) == (5.5, 8)
    assert "bfloat16 needs" in said(planned({"args": ["--dtype=bfloat16"]}, gpus=driver(**V100)).problems)


def test_a_context_that_does_not_fit_is_shortened_unless_args_ask_for_it():
    small = driver(total_mib=24564)
    plan = planned(gpus=small)
    assert flag(plan.services[0], "--max-model-len") == "auto"
    assert "holds about 33016" in said(plan.notes)
    assert "of the model's 131072 tokens" in said(plan.notes)
    assert "holds about" not in said(planned(gpus=driver(total_mib=81559)).notes)
    assert "KV cache 16.0 GiB for 131072 tokens" in said(planned({"args": LONG}, gpus=small).problems)
    assert "less than the 16384 MiB" in said(planned({"args": [*LONG, "--kv-cache-memory-bytes=1G"]}).problems)


@pytest.mark.parametrize(
    ("gpus", "mib"),
    [
        (driver(total_mib=81920), 0.92 * 81920),
        (driver(total_mib=24576), 24576 - 3072),  # room for its context, and for --deep
        (driver((12000,)), 40960 - 12000 - 3072),
        (driver(total_mib=20480), 17877),  # what it needs comes before --deep
    ],
)
def test_it_is_bound_to_what_others_leave(gpus, mib):
    assert bound_mib(planned({"gpus": [0]}, gpus=gpus).services[0]) == pytest.approx(mib, abs=5)


def test_sharers_take_what_they_need_and_no_more():
    shared = {"share_gpus": True}
    plan = planned(shared, shared | {"name": "b", "cache_tokens": 8192}, gpus=driver())
    assert not plan.problems
    assert [round(bound_mib(one) / 1024, 1) for one in plan.services] == [17.5, 18.0]
    assert [int(flag(one, "--kv-cache-memory-bytes")) >> 20 for one in plan.services] == [576, 1152]
    assert "has room for" in said(planned(shared, *(shared | {"name": name} for name in "bc"), gpus=driver()).problems)


def test_a_share_in_args_is_counted_and_is_the_only_one():
    def share(value, name="chat"):
        return {"name": name, "share_gpus": True, "args": ["--gpu-memory-utilization", value]}

    service = planned(share("0.5")).services[0]
    assert service.process.command.count("--gpu-memory-utilization") == 1
    assert "gives it 8.0 GiB, and it needs about 17.5 GiB" in said(planned(share("0.2")).problems)
    assert "and has room for 15.0 GiB" in said(planned(share("0.6"), share("0.5", "b"), gpus=driver()).problems)


def test_a_model_of_unknown_size_is_bound_too_and_does_not_restart_once_that_is_known():
    assert "Name it" in said(planned({"share_gpus": True}, models={}).problems)
    assert not planned({"share_gpus": True}, model={"error": f"{NOT_TOLD}: no route"}).problems
    fleet = FakeFleet({"h": {"serve": [CHAT | {"gpus": [0]}]}}, driver=driver((12000,)))
    before = fleet.plan()["h"].services[0]
    assert bound_mib(before) == pytest.approx(40960 - 12000 - 3072, abs=5)
    fleet.snapshots["h"] = type(fleet.snapshots["h"]).model_validate(
        fleet.snapshots["h"].model_dump() | {"models": sized(**LLAMA)}
    )
    assert fleet.plan()["h"].services[0].process == before.process


def test_its_bound_stays_while_it_runs_and_follows_the_room_once_it_cannot_start():
    fleet = FakeFleet({"h": {"serve": [dict(CHAT)]}}, driver=driver(), models=sized(**LLAMA))
    before, gpu = fleet.plan()["h"].services[0], fleet.snapshots["h"].driver.gpus[0]
    processes = [*gpu.processes, GpuProcess(pid=9, mib=9000, lineage=[9], name="train")]
    fleet.snapshots["h"].driver.gpus[0] = gpu.model_copy(update={"processes": processes, "used_mib": 24000})
    assert fleet.plan()["h"].services[0].process == before.process
    fleet.stop("h", "chat", state="restarting", exits=["status=1"])
    assert bound_mib(fleet.plan()["h"].services[0]) == pytest.approx(40960 - 9000 - 3072, abs=5)


@pytest.mark.parametrize(
    ("method", "gpus", "words"),
    [
        ("awq", driver(), ""),
        ("fp8", driver(), ""),
        ("gptq", driver(**V100), ""),
        ("awq", driver(**V100), "compute capability 7.5 or newer"),
        ("mxfp4", driver(capability=(7, 5)), "compute capability 8.0 or newer"),
        ("hqq", driver(), "does not know its quantization"),
        ("bitsandbytes_4bit", driver(), "vLLM 0.35.0 of vllm-cu130 does not know"),
        ("bitsandbytes_4bit", driver(version="550.54.15"), "needs bitsandbytes, and vllm-cu128 lacks"),
    ],
)
def test_quantized_weights_need_what_vllm_needs(method, gpus, words):
    found = said(planned(model={"quantization": method}, gpus=gpus).problems)
    assert words in found
    assert bool(found) == bool(words)


def test_it_tells_of_an_architecture_that_may_be_unknown_and_of_code_that_is_let_run():
    model = {"family": "wren", "own_code": ["wren.py"]}
    assert "does not know the architecture wren" in said(planned(model=model).notes)
    assert "own code" not in said(planned(model=model).notes)
    assert "runs its own code" in said(planned({"args": ["--trust-remote-code"]}, model=model).notes)


@pytest.mark.parametrize(
    ("task", "check", "result"),
    [("generate", "vllm.generate", {"text": "!!!!!!!!!!!!"}), ("embed", "model.embeddings", {"fault": "they are NaN"})],
)
def test_its_answers_are_judged(task, check, result):
    fleet = FakeFleet({"h": {"serve": [CHAT | {"task": task}]}}, driver=driver(), models=sized(**LLAMA))
    assert fleet.said(check).startswith("pass: chat")
    fleet.results["h", "chat", task] = result
    assert next(iter(result.values()))[:8] in fleet.only_fault("fail", "h", check)


def test_vectors_must_have_the_size_that_the_models_files_tell(tmp_path):
    (tmp_path / "config.json").write_text('{"hidden_size": 3}')
    service = planned({"task": "embed", "model": str(tmp_path)}).services[0]
    vectors = [{"embedding": one} for one in ([1, 0], [0.8, 0.6], [0, 1])]
    with http_server(lambda request: (200, {"data": vectors}) if request.body else (405, {})) as url:
        call = service.spec.task_trial(service, "embed")
        assert re.search(r"\b2\b.*\b3\b", call.function(**call.arguments | {"url": url}, timeout=10)["fault"])
        (tmp_path / "config.json").write_text('{"hidden_size": 2}')
        assert call.function(**call.arguments | {"url": url}, timeout=10)["fault"] is None


def test_a_failed_start_quotes_the_first_error_and_not_a_warning_that_names_one():
    log = [
        "gpufleet: starting vLLM",
        "(APIServer pid=7) WARNING 12-29 16:14:33 [system_utils.py:289] This can cause `OSError: [Errno 24] Too many`",
        "(EngineCore pid=8) ERROR 12-29 16:15:44 [core.py:1] ValueError: No available memory for the cache blocks.",
        "(APIServer pid=7) RuntimeError: Engine core initialization failed. See root cause above.",
    ]
    assert _excerpt("\n".join(log)).endswith("Its first error: ValueError: No available memory for the cache blocks.")
