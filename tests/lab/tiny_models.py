"""Tiny models of each family, and what the plan says of them beside what a stack's transformers does with them."""

import json
from pathlib import Path

import pytest

from gpufleet.agent.probe.model_size import measure
from gpufleet.services import fastchat_loading
from gpufleet.services.memory import cached
from gpufleet.services.quantization import METHODS
from gpufleet.snapshot.models import ModelSize
from gpufleet.stacks.lock import load_locks
from tests.fakes import plan_of, sized, workers
from tests.support import ROOT

TOKENS = 20
SMALL = {"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
PLAIN = SMALL | {"hidden_size": 64, "num_hidden_layers": 6, "num_attention_heads": 4}
GROUPED = PLAIN | {"num_key_value_heads": 2, "intermediate_size": 32}
WINDOW = GROUPED | {"sliding_window": 8}
EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = GROUPED | EXPERTS | {"num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
LATENT |= {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12}
MAMBA = GROUPED | {"mamba_d_state": 8, "mamba_d_conv": 4, "mamba_expand": 2, "use_mamba_kernels": False}
MAMBA_2 = MAMBA | {"mamba_n_heads": 4, "mamba_n_groups": 1, "mamba_chunk_size": 8}
ONLY_STATE = SMALL | {"hidden_size": 64, "num_hidden_layers": 6, "state_size": 8, "expand": 2, "conv_kernel": 4}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4}
DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 16, "shared_expert_intermediate_size": 16}
EYES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
SHARING = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 3, "head_dim": 16}
SHARING |= {"vocab_size_per_layer_input": 128, "activation_sparsity_pattern": [0.0] * 6}
# As on the hub, most leave keys to their config class. A name is a model type, and perhaps a variant.
_FAMILIES = {
    "llama": GROUPED,
    "llama wide heads": GROUPED | {"head_dim": 16, "num_key_value_heads": None},
    "gpt2": SMALL | {"n_embd": 64, "n_layer": 6, "n_head": 4},
    "bloom": SMALL | {"n_embed": 64, "n_layer": 6, "n_head": 4},
    "gpt_bigcode": SMALL | {"n_embd": 64, "n_layer": 6, "n_head": 4},
    "falcon": PLAIN,
    "falcon new": PLAIN | {"new_decoder_architecture": True, "num_kv_heads": 2},
    "gemma": GROUPED,
    "qwen3": GROUPED,
    "mistral": WINDOW,
    "mistral long window": GROUPED,
    "mixtral": WINDOW | EXPERTS,
    "phi3": WINDOW,
    "starcoder2": WINDOW,
    "qwen2 unused window": WINDOW | {"use_sliding_window": False, "max_window_layers": 2},
    "qwen2": WINDOW | {"use_sliding_window": True, "max_window_layers": 4},
    "gemma2": WINDOW,
    "gemma3_text": WINDOW | {"sliding_window_pattern": 3},
    "gemma3": {"text_config": WINDOW, "vision_config": EYES, "mm_tokens_per_image": 4},
    "gemma3n_text": WINDOW | SHARING,
    "cohere2": WINDOW,
    "exaone4": WINDOW,
    "olmo3": WINDOW,
    "gpt_oss": WINDOW | EXPERTS,
    "llama4_text": GROUPED | EXPERTS | {"attention_chunk_size": 8, "intermediate_size_mlp": 32},
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "qwen3_next": GROUPED | EXPERTS | DELTA,
    "minimax": WINDOW | EXPERTS,
    "lfm2": GROUPED | {"full_attn_idxs": [1, 4], "conv_L_cache": 3},
    "jamba": MAMBA | EXPERTS | {"attn_layer_period": 3, "attn_layer_offset": 1},
    "bamba": MAMBA_2 | {"attn_layer_indices": [1, 4]},
    "granitemoehybrid": MAMBA_2 | EXPERTS | {"layer_types": ["mamba", "mamba", "attention"] * 2},
    "falcon_h1": MAMBA_2 | {"mamba_d_ssm": 128},
    "zamba2": MAMBA | {"layers_block_type": ["mamba", "hybrid"] * 3, "attention_head_dim": 32, "mamba_ngroups": 1},
    "mamba": ONLY_STATE,
    "falcon_mamba": ONLY_STATE,
    "mamba2": ONLY_STATE | {"num_heads": 4, "head_dim": 32, "n_groups": 1, "chunk_size": 8},
}
FAMILIES = {name: config | {"model_type": name.split()[0]} for name, config in _FAMILIES.items()}


def _load(family="llama", form="plain", dtype="float32", **changes):
    plain = FAMILIES[family] | {"num_hidden_layers": 2}
    return {"plain": plain, "config": plain | changes, "form": form, "dtype": dtype}


MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
LOADS = {
    "plain": _load(),
    "unknown": _load(model_type="qwen3_5"),
    "unknown with a tokenizer of its own": _load(model_type="qwen3_5", auto_map={"AutoTokenizer": ["t.T", None]}),
    "no text model": _load(model_type="clip"),
    "fp8 without a method": _load(form="fp8"),
    "modelopt": _load(form="fp8", quantization_config={"quant_method": "modelopt"}),
    "mlx": _load(quantization_config={"bits": 4, "group_size": 64}),
    "bitsandbytes": _load(quantization_config={"load_in_4bit": True}),
    "mxfp4 in bfloat16": _load("gpt_oss", "mxfp4", "bfloat16", **MXFP4),
    "mxfp4 in float32": _load("gpt_oss", "mxfp4", **MXFP4),
    **{
        name: _load(quantization_config={"quant_method": name, "bits": 3 if name == "spqr" else 4})
        for name in METHODS
        if name != "mxfp4" and "bitsandbytes" not in name
    },
}


def built_by(python):
    """`python` runs a script in a stack, and returns what that printed."""
    script = Path(__file__).with_name("build_tiny_models.py").read_text()
    return json.loads(python(f"{script}\nmain({FAMILIES!r}, {LOADS!r}, {TOKENS})\n").splitlines()[-1])


def size_of(config, header=b""):
    files = {"config.json": json.dumps(config).encode(), "model.safetensors": header}
    return ModelSize(**measure(dict.fromkeys(files, 1), lambda name, count: files[name][:count]))


def assert_as_planned(built, stack):
    lock = load_locks(ROOT)[stack]
    (catalogue,) = lock.transformers.catalogues
    assert (catalogue.model_types, catalogue.quantizations) == (built["model_types"], built["quantizations"])

    sizes = {name: size_of(FAMILIES[name]) for name in built["caches"]}
    assert len(sizes) > 15
    for name, real in built["caches"].items():
        size = sizes[name]
        assert real["handed"] != any(fastchat_loading.of_generating(size, lock)), name
        if real["kv"] is None and stack == "cu117":
            continue
        assert cached(size, fastchat_loading.storage(size, lock, [], 4, 4), TOKENS) == real["kv"], name
        # LFM2 makes a state for its attention layers too, and leaves it unused.
        assert size.state_values == pytest.approx(real["state"], rel=0.34 * (name == "lfm2")), name

    for name, real in built["loads"].items():
        size = size_of(LOADS[name]["config"], bytes.fromhex(real["header"]))
        host = workers({"args": ["--dtype", LOADS[name]["dtype"]]}) | {"device": "cpu", "stack": stack}
        refusals = plan_of(host, models=sized(**size.model_dump())).problems
        assert [problem.check for problem in refusals] == ["model.loadable"] * bool(real["error"]), (
            name,
            real["error"],
        )
        assert real["error"] or size.parameters + size.packed_parameters == real["parameters"], name
