import inspect
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.agent.probe import model_cache, model_size
from gpufleet.agent.probe.model_size import measure
from gpufleet.snapshot.models import ModelSize
from tests import own_code
from tests.fakes import WORKER, driver, plan_of, sized, workers
from tests.lab.fleet import SMOLLM
from tests.lab.gpus import build_driver, machine
from tests.support import Workspace, free_ports, header, http_server

LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 4096,
}


def size_of(files, sizes=()):
    content = {name: value if isinstance(value, bytes) else json.dumps(value).encode() for name, value in files.items()}
    return ModelSize(**measure(dict.fromkeys(content, 1) | dict(sizes), lambda name, count: content[name][:count]))


def test_shards_are_summed_and_quantized_weights_keep_their_size():
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    shards = {"1.safetensors": header(a=("F32", 100, 400)), "2.safetensors": header(b=("I32", 10, 40))}
    size = size_of(
        {"config.json": LLAMA_70B, "model.safetensors.index.json": index, "consolidated.safetensors": b""} | shards
    )
    assert (size.parameters, size.packed, size.stored, size.error) == (100, 40, 440, None)
    assert size.cached_values * 2 == 320 * 1024


def test_pickled_weights_count_by_their_size_and_the_configs_dtype():
    config = {
        "model_type": "gpt2",
        "n_layer": 12,
        "n_head": 12,
        "n_embd": 768,
        "n_positions": 1024,
        "torch_dtype": "float16",
    }
    size = size_of({"config.json": config}, {"pytorch_model.bin": 1000, "training_args.bin": 7})
    assert (size.parameters, size.cached_values, size.context) == (500, 2 * 12 * 768, 1024)


def test_the_family_is_known_even_where_the_size_is_not():
    size = size_of({"config.json": LLAMA_70B, "model.safetensors": b"version https"})
    assert (size.family, size.error) == ("llama", "model.safetensors has no safetensors header")


VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3) | st.floats(), lambda inner: st.lists(inner, max_size=2)
)


@given(
    st.dictionaries(st.sampled_from([*LLAMA_70B, "text_config"]), VALUES) | VALUES,
    st.binary() | st.tuples(st.just("F16") | VALUES, VALUES, VALUES).map(lambda tensor: header(a=tensor)),
)
def test_any_files_give_a_size_or_a_reason(config, weights):
    size = size_of({"config.json": config, "model.safetensors": weights})
    assert size.error or size.stored >= 0


KEYS = re.findall(r'"([a-z]\w+)"', inspect.getsource(model_cache) + inspect.getsource(model_size))
ODD = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.sampled_from([10**400, 1.5, "", "mamba", "mxfp4", "M*-"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=5,
)


@given(st.dictionaries(st.sampled_from(KEYS), ODD, min_size=8, max_size=30), st.sampled_from(["U8", "F8_E4M3", "F16"]))
def test_any_config_is_planned(odd, dtype):
    size = size_of({"config.json": LLAMA_70B | odd, "model.safetensors": header(a=(dtype, 64, 64))})
    plan = plan_of(workers({}), driver=driver(), models=sized(**size.model_dump()))
    assert plan.problems or plan.notes


@pytest.fixture
def plan_with(tmp_path):
    """Plans for this machine, with one simulated H100."""
    build_driver(tmp_path)
    (tmp_path / "gpus.txt").write_text(machine("580.95.05", "H100"))
    env = {"LD_LIBRARY_PATH": str(tmp_path), "SIMNVML_FILE": str(tmp_path / "gpus.txt"), "TOKEN": "marker-token"}
    workspace, ports = Workspace(tmp_path / "workspace", env), free_ports(2)

    def plan(worker, status=0, **data):
        host = {"prefix": str(tmp_path / "prefix"), "fastchat_controller": {"port": ports[0]}}
        workspace.write({"@local": host | {"fastchat_workers": [WORKER | worker | {"port": ports[1]}]} | data})
        return workspace.json("plan", status=status)["hosts"]["@local"]

    return plan


def test_a_model_that_does_not_fit_is_refused_from_its_headers_alone(plan_with):
    files = {
        "config.json": json.dumps(LLAMA_70B).encode(),
        "model.safetensors": header(a=("BF16", 70 * 10**9, 140 * 10**9)),
    }
    calls = []

    def hub(request):
        calls.append((request.headers["Range"], request.headers["Authorization"]))
        siblings = [{"rfilename": name} for name in files]
        return 200, files.get(
            request.path.rpartition("/")[2], {"id": "org/model", "sha": "c0ffee", "siblings": siblings}
        )

    with http_server(hub) as url:
        host = plan_with({}, 1, download_env={"HF_ENDPOINT": url}, hub_token={"env": "TOKEN"})
    assert "(weights 130.4 GiB, KV cache 1.2 GiB for 4096 tokens" in host["problems"][0]["message"]
    assert calls[-1] == ("bytes=0-262143", "Bearer marker-token")


def test_an_unknown_architecture_is_refused_on_a_cpu_too(plan_with, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(LLAMA_70B | {"model_type": "qwen3_5"}))
    (tmp_path / "model/model.safetensors").write_bytes(header(a=("F16", 1, 2)) + b"00")
    (problem,) = plan_with({"model": str(tmp_path / "model")}, 1, device="cpu")["problems"]
    assert "transformers 4.57.6 of cu130 does not know the architecture qwen3_5" in problem["message"]


def test_own_code_is_told_of_before_the_download_on_a_cpu_too(plan_with):
    files = own_code.files()
    listing = {"id": "org/model", "sha": "c0ffee", "siblings": [{"rfilename": name} for name in files]}
    with http_server(lambda request: (200, files.get(request.path.rpartition("/")[2], listing))) as url:
        (note,) = plan_with({}, device="cpu", download_env={"HF_ENDPOINT": url})["notes"]
    assert "org/model runs its own code" in note["message"]


def test_a_hub_that_does_not_tell_is_no_error(plan_with):
    with http_server(lambda request: (401, {})) as url:
        host = plan_with({}, download_env={"HF_ENDPOINT": url})
        on_cpu = plan_with({}, device="cpu", download_env={"HF_ENDPOINT": url})
    assert "w: its model is unknown: the hub did not tell" in on_cpu["notes"][0]["message"]
    assert "whether w fits is unknown: the hub did not tell" in host["notes"][0]["message"]


@pytest.mark.stack
def test_a_real_model_is_sized_on_the_real_hub(plan_with):
    assert "(weights 0.3 GiB, KV cache 0.1 GiB for 4096 tokens" in plan_with(SMOLLM)["notes"][0]["message"]
