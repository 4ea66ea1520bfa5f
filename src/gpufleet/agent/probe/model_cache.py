"""What a model's layers keep of a text, from its config. How an engine stores that is for its service to say.

Where a config is not understood, a layer counts as full attention, which keeps the most.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..core.common import Json

if TYPE_CHECKING:
    from ..protocol import readings

FULL, WINDOW, STATE, BOTH, NOTHING = "full", "window", "state", "both", "nothing"
MOST_LAYERS = 4096
# The words of layer_types, layers_block_type and block_types, the letters of hybrid_override_pattern, and MiniMax's 0.
_KINDS = {
    **dict.fromkeys(("sliding_attention", "chunked_attention"), WINDOW),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "recurrent", "M", "0"), STATE),
    **dict.fromkeys(("mlp", "moe", "-", "E"), NOTHING),
    "hybrid": BOTH,
}
_EVERY_LAYER = {"falcon_h1": BOTH, **dict.fromkeys(("mamba", "mamba2", "falcon_mamba", "rwkv", "xlstm"), STATE)}
_GEMMA = {"head_dim": 256, "sliding_window": 4096}
_QWEN = {"use_sliding_window": False, "max_window_layers": 28}
# What the config classes of transformers take for a key that the file leaves out.
_DEFAULTS: dict[str, Json] = {
    "cohere2": {"sliding_window": 4096, "sliding_window_pattern": 4},
    "exaone4": {"sliding_window": 4096, "sliding_window_pattern": 4},
    "falcon": {"multi_query": True},
    "gemma": {"head_dim": 256},
    "gemma2": {**_GEMMA, "num_key_value_heads": 4, "sliding_window_pattern": 2},
    "gemma3_text": {**_GEMMA, "num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window_pattern": 6},
    "gemma3n_text": {**_GEMMA, "sliding_window": 512, "sliding_window_pattern": 5, "num_kv_shared_layers": 15},
    "gpt_bigcode": {"multi_query": True},
    "gpt_oss": {"head_dim": 64, "sliding_window": 128, "sliding_window_pattern": 2},
    "jamba": {"attn_layer_period": 8, "attn_layer_offset": 4},
    "llama4_text": {"head_dim": 128, "attention_chunk_size": 8192, "sliding_window_pattern": 4},
    "minimax": {"full_attention_interval": 2},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "olmo3": {"sliding_window": 4096, "sliding_window_pattern": 4},
    "qwen2": _QWEN,
    "qwen2_moe": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 128},
    "qwen3_moe": _QWEN,
    "qwen3_next": {"head_dim": 256, "full_attention_interval": 4},
    "vaultgemma": {**_GEMMA, "sliding_window_pattern": 2},
}


def _count(value: Any) -> int:
    return value if type(value) is int and 0 < value < 2**31 else 0


def number(config: Json, *names: str) -> int:
    """The first of these that is a count, or 0."""
    return next(filter(None, (_count(config.get(name)) for name in names)), 0)


def part(config: Any, name: str) -> Json:
    found = config.get(name) if isinstance(config, dict) else None
    return found if isinstance(found, dict) else {}


def _listed(config: Json, *names: str) -> list[Any]:
    return next((config[name] for name in names if isinstance(config.get(name), list)), [])


def text_part(config: Json) -> Json:
    """The config of the language model, which one for images or sound holds among others."""
    inner = part(config, "text_config") or part(config, "llm_config") or part(config, "language_config")
    family = str(inner.get("model_type") or config.get("model_type"))
    family = f"{family}_text" if f"{family}_text" in _DEFAULTS else family
    return {**_DEFAULTS.get(family, {}), **config, **inner, "model_type": family}


class _Layers:
    def __init__(self, text: Json, own_code: bool) -> None:
        self.text, self.family, self.own_code = text, text["model_type"], own_code
        self.hidden = number(text, "hidden_size", "n_embd", "n_embed", "d_model", "model_dim")
        self.heads = number(
            text, "num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads", "attention_heads"
        )
        named = number(text, "attention_head_dim", "head_dim", "d_kv", "kv_channels")
        self.head_size = named or self.hidden // (self.heads or 1)
        self.count = number(text, "num_decoder_layers", "decoder_layers", "num_hidden_layers") or number(
            text, "n_layer", "n_layers", "num_layers", "num_transformer_layers"
        )
        if self.family == "longcat_flash":  # each of its layers attends twice
            self.count = 2 * number(text, "num_layers")
        self.count = self.count if self.count <= MOST_LAYERS else 0
        # With use_sliding_window off, transformers drops the window that Qwen's configs name all the same.
        sliding = number(text, "sliding_window", "attention_chunk_size", "attention_window_size")
        self.window = sliding if text.get("use_sliding_window", True) else 0

    def _of(self, index: int, *names: str) -> Any:
        values = _listed(self.text, *names)
        return values[index] if index < len(values) else None

    def _attends(self, index: int) -> bool | None:
        """Whether a layer attends, in a hybrid that says only where its attention is. None for other models."""
        text = self.text
        for name in ("attn_layer_indices", "full_attn_idxs"):
            if isinstance(text.get(name), list):
                return index in text[name]
        if counted_from_one := _listed(part(text, "linear_attn_config"), "full_attn_layers"):
            return index + 1 in counted_from_one
        if period := number(text, "attn_layer_period"):
            return index % period == number(text, "attn_layer_offset")
        if interval := number(text, "full_attention_interval"):
            first = 0 if self.family == "minimax" else interval - 1
            return index % interval == first
        return False if self.family == "bamba" else None

    def _slides(self, index: int) -> bool:
        if self.own_code:  # code from before layer_types makes a cache that knows of no window
            return False
        if period := number(self.text, "sliding_window_pattern"):
            return (index + 1) % period != 0
        return self.family not in ("qwen2", "qwen3", "dots1") or index >= number(self.text, "max_window_layers")

    def kind(self, index: int) -> str:
        text = self.text
        block = part(self._of(index, "block_configs"), "attention")
        shares = index >= self.count - number(text, "num_kv_shared_layers")
        if block.get("no_op") or block.get("replace_with_linear") or shares:
            return NOTHING
        if self.family in _EVERY_LAYER:
            return _EVERY_LAYER[self.family]
        if cycle := _listed(text, "block_types"):
            return _KINDS.get(str(cycle[index % len(cycle)]), WINDOW)
        pattern = text.get("hybrid_override_pattern")
        letter = pattern[index : index + 1] if isinstance(pattern, str) else ""
        named = letter or self._of(index, "layer_types", "layers_block_type", "attn_type_list")
        if named is not None:
            return _KINDS.get(str(named), FULL)
        if (attends := self._attends(index)) is not None:
            return FULL if attends else STATE
        return WINDOW if self._slides(index) else FULL

    def kv_heads(self, index: int) -> int:
        text = self.text
        if group := number(part(self._of(index, "block_configs"), "attention"), "n_heads_in_group"):
            return self.heads // group
        if own := _count(self._of(index, "num_key_value_heads_per_layer", "num_key_value_heads", "num_kv_heads")):
            return own
        if text.get("multi_query") and not text.get("new_decoder_architecture"):
            return 1
        grouped = number(text, "multi_query_group_num") if text.get("multi_query_attention", True) else 0
        named = number(text, "num_key_value_heads", "num_kv_heads", "n_head_kv") or grouped
        return named or number(part(text, "attn_config"), "kv_n_heads") or self.heads

    def values(self, index: int) -> int:
        """Count the numbers in one token's keys and values."""
        text = self.text
        if number(text, "kv_lora_rank"):  # latent attention, expanded for every head
            key = number(text, "qk_nope_head_dim") + number(text, "qk_rope_head_dim")
            return self.heads * (key + (number(text, "v_head_dim") or self.head_size))
        return self.kv_heads(index) * (self.head_size + (number(text, "v_head_dim") or self.head_size))

    def state(self) -> int:
        """Count the numbers of a layer without attention: its recurrent state, and its convolution's inputs."""
        text = self.text
        if heads := number(text, "linear_num_value_heads"):  # gated delta rule
            key, value = number(text, "linear_key_head_dim"), number(text, "linear_value_head_dim")
            channels = 2 * number(text, "linear_num_key_heads") * key + heads * value
            return heads * key * value + channels * number(text, "linear_conv_kernel_dim")
        if size := number(text, "mamba_d_state", "ssm_state_size", "state_size"):
            by_heads = number(text, "mamba_num_heads") * number(text, "mamba_head_dim")
            inner = number(text, "mamba_d_ssm") or by_heads or number(text, "mamba_expand", "expand") * self.hidden
            channels = inner + 2 * number(text, "mamba_n_groups", "mamba_ngroups", "n_groups") * size
            return inner * size + channels * number(text, "mamba_d_conv", "conv_kernel")
        if self.family.startswith("minimax"):  # lightning attention
            return self.heads * self.head_size**2
        return self.hidden * number(text, "conv_L_cache", "conv1d_width")


def cache_of(text: Json, own_code: bool) -> readings.ModelSize:
    """Work out the size of a model's cache from the config of its language model."""
    layers = _Layers(text, own_code)
    kinds = [layers.kind(index) for index in range(layers.count)]
    attending = [index for index, kind in enumerate(kinds) if kind in (FULL, WINDOW, BOTH)]
    rank = number(text, "kv_lora_rank")
    return {
        "heads": layers.heads,
        "kv_heads": max(map(layers.kv_heads, attending), default=0),
        "cached_values": sum(map(layers.values, attending)),
        "repeats_heads": bool(text.get("new_decoder_architecture")),
        "window": layers.window,
        "windowed_values": sum(layers.values(index) for index in attending if kinds[index] == WINDOW and layers.window),
        "latent_values": len(attending) * (rank + number(text, "qk_rope_head_dim")) if rank else 0,
        "state_values": layers.state() * sum(kind in (STATE, BOTH) for kind in kinds),
    }
