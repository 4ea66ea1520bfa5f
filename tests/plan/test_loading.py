"""What a stack can load, and in how much memory. The configs have the shapes of published models."""

import json
import re

import pytest

from gpufleet.agent.core.common import HostError
from gpufleet.agent.probe.model_size import measure
from gpufleet.errors import UsageError
from gpufleet.plan.refusals import refusals
from gpufleet.stacks.cataloguing import catalogue_of, write_catalogue
from gpufleet.stacks.lock import load_locks
from tests.fakes import WORKER, FakeFleet, bare, driver, flag, plan_of, sized, workers
from tests.support import ROOT, header

A100, H100 = {"total_mib": 40960}, {"name": "H100", "capability": (9, 0), "total_mib": 81559}
L4 = {"name": "L4", "capability": (8, 9), "total_mib": 23034}
OWN_CODE = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}


def shape(family, layers, heads, kv_heads, hidden, **more):
    sizes = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": family, "hidden_size": hidden} | sizes | more


LLAMA = shape("llama", 32, 32, 8, 4096)
MISTRAL = shape("mistral", 32, 32, 8, 4096, sliding_window=4096)
GPT_OSS = shape("gpt_oss", 24, 64, 8, 2880, head_dim=64, sliding_window=128)
DEEPSEEK = shape("deepseek_v2", 27, 16, 16, 2048, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64)
DEEPSEEK |= {"v_head_dim": 128}
FALCON_40B = shape("falcon", 60, 128, None, 8192, num_kv_heads=8, new_decoder_architecture=True)
BLOCKS = [{"n_heads_in_group": 8}, {"n_heads_in_group": 16}, {"no_op": True}, {"replace_with_linear": True}]
DECI = shape("nemotron-nas", 40, 64, None, 8192, block_configs=[{"attention": one} for one in BLOCKS * 10]) | OWN_CODE
NEMOTRON_H = shape("nemotron_h", 8, 32, 8, 4096, hybrid_override_pattern="M-M*-M*-", attention_head_dim=128) | OWN_CODE
KIMI = DEEPSEEK | OWN_CODE | {"model_type": "kimi_linear", "linear_attn_config": {"full_attn_layers": [4, 8, 27]}}
MXFP4_20B = {
    "dense": ("BF16", 18 * 10**8, 36 * 10**8),
    "a_blocks": ("U8", 0, 955 * 10**7),
    "a_scales": ("U8", 0, 6 * 10**8),
}


def model(config, files=("own.py",), **tensors):
    content = {"config.json": json.dumps(config).encode(), **dict.fromkeys(files, b"")}
    content["model.safetensors"] = header(**tensors or {"a": ("F16", 1000, 2000)})
    return sized(**{"task": None} | measure(dict.fromkeys(content, 1), lambda name, count: content[name][:count]))


def quantized(method, config=LLAMA, **more):
    return config | {"quantization_config": {"quant_method": method, **more}}


def planned(models, gpu=A100, stack="cu130", workspace=ROOT, host=(), **worker):
    data = workers(worker) | {"stack": stack} | dict(host)
    return plan_of(data, workspace, driver=driver([0, 0], **gpu), models=models)


def said(plan):
    return "\n".join(f"{one.check}: {one.message} {one.fix}" for one in [*plan.problems, *plan.notes])


def own_stack(workspace, **versions):
    lock = json.loads((ROOT / "stacks/cu130.lock.json").read_text()) | {"automatic": False}
    added = [lock["pypi"][0] | {"name": name.replace("_", "-"), "version": text} for name, text in versions.items()]
    lock["pypi"] = list({package["name"]: package for package in [*lock["pypi"], *added]}.values())
    (workspace / "stacks").mkdir(exist_ok=True)
    (workspace / "stacks/mine.lock.json").write_text(json.dumps(lock))
    return {"stack": "mine", "workspace": workspace}


def cache_gib(plan):
    return float(re.search(r"KV cache ([\d.]+) GiB", said(plan))[1])


@pytest.mark.parametrize(
    ("config", "stack", "numbers"),
    [
        (LLAMA, "cu130", 32 * 2048 * 2**20),
        (MISTRAL, "cu128", 32 * 2048 * 4096),
        (MISTRAL, "cu117", 32 * 2048 * 2**20),
        (MISTRAL | OWN_CODE, "cu130", 32 * 2048 * 2**20),
        (GPT_OSS, "cu130", 12 * 1024 * (2**20 + 128)),
        (DEEPSEEK, "cu130", 27 * 16 * 320 * 2**20),
        (FALCON_40B, "cu130", 60 * 128 * 128 * 2**20),
        ({"text_config": LLAMA | {"layer_types": ["linear_attention", "full_attention"] * 16}}, "cu130", 2**35),
        (DECI, "cu130", 10 * (8 + 4) * 256 * 2**20),
        (NEMOTRON_H, "cu130", 2 * 2048 * 2**20),
        (KIMI, "cu130", 3 * 16 * 320 * 2**20),
    ],
)
def test_the_cache_of_a_million_tokens(config, stack, numbers):
    assert cache_gib(planned(model(config), stack=stack, cache_tokens=2**20)) == round(2 * numbers / 2**30, 1)


@pytest.mark.parametrize(
    ("config", "gpus", "numbers"),
    [(MISTRAL, 1, 32 * 2048), (FALCON_40B, 2, 60 * 4 * 128), (shape("llama", 32, 32, 1, 4096), 2, 32 * 256)],
)
def test_mii_keeps_every_token_and_at_least_one_kv_head_on_each_gpu(config, gpus, numbers):
    host = {"mii": [WORKER | {"gpu_count": gpus, "cache_tokens": 2**20}]}
    assert cache_gib(plan_of(host, driver=driver([0, 0]), models=model(config))) == 2 * numbers / 1024


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        (LLAMA | {"model_type": "qwen3_5"}, {}, "4.57.6 of cu130 does not know the architecture qwen3_5"),
        (LLAMA | {"model_type": "qwen3"}, {"stack": "cu117"}, 'one that can: "cu128" (driver 525), "cu130"'),
        (LLAMA | {"model_type": "x", "auto_map": {"AutoConfig": "own.C"}}, {}, "code has no AutoModelForCausalLM"),
        (LLAMA | {"model_type": "qwen2_vl"}, {}, "has no AutoModelForCausalLM for qwen2_vl"),
        ({"model_type": "t5"}, {}, "only if its name has flan-"),
        (quantized("fp8"), {}, "FP8 (fp8), which needs compute capability 8.9 or newer, which GPU 0, A100"),
        (quantized("fp8"), {"host": {"device": "cpu"}}, "runs on the CPU"),
        (quantized("fp8"), {"gpu": L4, "stack": "cu117"}, "4.44.2 of cu117 does not know its quantization, fp8"),
        (quantized("fp8"), {"gpu": H100, "args": ["--load-8bit"]}, "--load-8bit reads plain weights"),
        (quantized("fbgemm_fp8"), {"gpu": L4}, "compute capability 9.0"),
        (quantized("fbgemm_fp8"), {"gpu": H100}, "needs fbgemm-gpu-genai"),
        (quantized("compressed-tensors"), {"gpu": H100}, '--base cu130 --add "compressed-tensors"'),
        (quantized("gptq") | OWN_CODE, {}, "needs optimum and gptqmodel"),
        (quantized("gptq"), {"stack": "cu117"}, "needs optimum and auto-gptq"),
        (quantized("awq"), {}, "needs autoawq"),
        (quantized("exl2"), {}, "does not know its quantization, exl2"),
        (quantized("mxfp4", GPT_OSS), {"args": ["--dtype", "float16"]}, "does not run beside float16"),
        (LLAMA, {"args": ["--enable-exllama"]}, "needs exllamav2"),
    ],
)
def test_what_the_stack_cannot_load_is_refused(config, options, words):
    plan = planned(model(config), **options)
    assert ([problem.check for problem in plan.problems], plan.release) == (["model.loadable"], None)
    assert words in said(plan)


@pytest.mark.parametrize(
    ("config", "options", "note"),
    [
        (LLAMA | {"model_type": "baichuan"} | OWN_CODE, {"stack": "cu117"}, "runs its own code"),
        ({"model_type": "mpnet", "architectures": ["MPNetModel"]}, {}, None),
        (quantized("fp8"), {"gpu": L4}, None),
        (quantized("gptq"), {"args": ["--gptq-wbits", "4"]}, None),
        (LLAMA | {"auto_map": {"AutoModelForCausalLM": "org/other--own.Model"}}, {}, "org/other--own.py"),
        (LLAMA | {"model_type": "jamba"}, {}, "hand FastChat no cache"),
        (LLAMA | {"model_type": "gemma2"}, {"stack": "cu117"}, 'one that can: "cu128"'),
        (quantized("fp8"), {"host": {"ignore_checks": ["model.loadable"]}}, "since ignore_checks has model.loadable"),
    ],
)
def test_what_may_load_is_not_refused(config, options, note):
    plan = planned(model(config), **options)
    assert plan.release
    assert note in said(plan) if note else "model.loadable" not in said(plan)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("google/flan-t5-small", {"model_type": "t5"}),
        ("org/chatglm3", {"model_type": "chatglm", "auto_map": {"AutoConfig": "own.C", "AutoModel": "own.M"}}),
    ],
)
def test_fastchat_takes_another_class_for_some_names(name, config):
    assert planned({f"{name}@main": model(config)["org/model@main"]}, model=name).release


def test_fp8_gets_the_gpu_that_runs_it():
    gpus = driver([0, 0])
    vars(gpus.gpus[1]).update(H100)
    plan = plan_of(workers({}), driver=gpus, models=model(quantized("fp8")))
    assert ([gpu.name for gpu in plan.services[1].gpus], plan.problems) == (["H100"], [])


def test_mxfp4_counts_unpacked_unless_the_stack_has_its_kernels(tmp_path):
    models = model(quantized("mxfp4", GPT_OSS), **MXFP4_20B)
    (problem,) = planned(models, L4).problems
    assert (problem.check, "weights 38.9 GiB once mxfp4 is unpacked" in problem.message) == ("gpu.memory", True)
    assert "needs kernels, which cu130 lacks" in problem.fix
    roomy = planned(models, H100)
    assert (roomy.problems, flag(roomy.services[1], "--dtype")) == ([], "bfloat16")
    packed = planned(models, L4, **own_stack(tmp_path, kernels="0.10.0"))
    assert (packed.problems, "weights 12.8 GiB," in said(packed)) == ([], True)
    assert "--dtype" not in packed.services[1].process.command


def test_a_stack_of_ones_own_has_the_packages_that_it_has(tmp_path):
    mine = own_stack(tmp_path, autoawq="0.2.9", bitsandbytes="0.48.1", compressed_tensors="0.12.2", hqq="0.1")
    assert planned(model(quantized("awq")), **mine).release
    assert "needs hqq>=0.2.1" in said(planned(model(quantized("hqq")), **mine))
    eight_bits = model(quantized("bitsandbytes", load_in_8bit=True))
    assert "moves a model onto a single GPU" in said(planned(eight_bits, **mine))
    assert planned(eight_bits, gpu_count=2, **mine).release
    four_bits = quantized("compressed-tensors", config_groups={"g": {"weights": {"num_bits": 4}}})
    assert "weights 16.0 GiB once" in said(planned(model(four_bits, weight_packed=("I32", 2**30, 2**32)), **mine))


@pytest.mark.parametrize(
    ("version", "family", "words"),
    [("4.51.3", "qwen3_5", "cannot load"), ("4.51.3", "qwen3", "is unknown"), ("5.2.0", "qwen3_5", "is unknown")],
)
def test_a_release_without_a_catalogue_is_judged_by_its_neighbours(tmp_path, version, family, words):
    plan = planned(model(LLAMA | {"model_type": family}), **own_stack(tmp_path, transformers=version))
    assert (words in said(plan), bool(plan.problems)) == (True, words == "cannot load")


SOURCE = {
    "models/auto/auto_mappings.py": "CONFIG_MAPPING_NAMES = OrderedDict([('deepseek_v2', 'C')])",
    "models/auto/configuration_auto.py": "CONFIG_MAPPING_NAMES.update({'qwen3_5': 'C'})",
    "models/auto/modeling_auto.py": "".join(
        f"MODEL_{name}MAPPING_NAMES = OrderedDict([('qwen3_5', ('A', 'B')), ('deepseek_v2', 'A')])\n"
        for name in ("", "FOR_CAUSAL_LM_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_")
    ),
    "quantizers/auto.py": "AUTO_QUANTIZER_MAPPING = {'fp8': Quantizer}",
    "models/deepseek_v3/modeling_deepseek_v3.py": "cache.update(kv_nope, k_rot, self.layer_idx)",
}


def test_a_workspace_catalogue_tells_of_a_later_release(tmp_path):
    mine = own_stack(tmp_path, transformers="5.27.1")
    path = write_catalogue(catalogue_of("5.27.1", SOURCE.get), tmp_path / "stacks")
    assert "model.loadable" not in said(planned(model(LLAMA | {"model_type": "qwen3_5"}), **mine))
    assert cache_gib(planned(model(DEEPSEEK), cache_tokens=2**20, **mine)) == round(27 * 576 * 2 / 1024, 1)
    assert "fp8 is unpacked" in said(planned(model(quantized("fp8", DEEPSEEK)), **mine))
    with pytest.raises(HostError, match="not where other releases have them"):
        catalogue_of("6.0", lambda module: "")
    path.write_text('{"format": 1, "version": "soon"}')
    with pytest.raises(UsageError, match="fix: Delete it"):
        load_locks(tmp_path)


@pytest.mark.parametrize(
    ("config", "gpus", "words"),
    [
        (quantized("fp8"), 1, "MII reads only plain ones"),
        (LLAMA | {"model_type": "qwen"} | OWN_CODE, 1, "runs no model's own code"),
        (shape("llama", 32, 24, 8, 3072), 3, "8 KV heads cannot be split over 3"),
    ],
)
def test_what_mii_cannot_load(config, gpus, words):
    host = {"mii": [WORKER | {"gpu_count": gpus}]}
    (problem,) = plan_of(host, driver=driver([0] * 3, **H100), models=model(config)).problems
    assert (problem.check, words in problem.message) == ("model.loadable", True)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("manager", ["systemd", "supervisor"])
def test_a_service_that_runs_is_not_refused_until_its_model_or_stack_changes(device, manager):
    host = workers({}) | {"device": device}
    fleet = FakeFleet({"h": host}, driver=driver(), models=sized(), systemd=manager == "systemd")
    unknown = bare(models=model(FALCON_40B | {"model_type": "x"}, a=("F16", 10**11, 2))).models["org/model@main"]
    fleet.snapshots["h"].models["org/model@main"].size = unknown.size
    assert (refusals(fleet.changes("h")), fleet.changes("h").release_is_due) == ([], False)
    assert fleet.said("model.loadable") == "pass: w0: cu130 has loaded its model"
    fleet.hosts["h"] = host | {"stack": "cu128"}
    assert fleet.said("model.loadable").startswith("fail: w0 cannot load org/model")
    fleet.hosts["h"] = workers({"model": "org/mod"}) | {"device": device}
    fleet.snapshots["h"].models["org/mod@main"] = unknown
    assert [problem.check for problem in refusals(fleet.changes("h"))] == ["model.loadable"]
