"""Small real models as GGUF files. The hub's copies of them are other people's, and conda-forge has no converter."""

import json
import re

import gguf
import numpy as np

Q8_0 = gguf.GGMLQuantizationType.Q8_0


def _tensors(path):
    raw = np.memmap(path, mode="r")
    start = 8 + int(raw[:8].view("<u8")[0])
    for name, entry in json.loads(raw[8:start].tobytes()).items():
        if entry.get("dtype") in ("BF16", "F32"):
            data = raw[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]]
            wide = data.view(np.uint32) if entry["dtype"] == "F32" else data.view(np.uint16).astype(np.uint32) << 16
            yield name, np.array(wide).view(np.float32).reshape(entry["shape"])


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _begin(files, target, architecture):
    config = json.loads(files["config.json"].read_text())
    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    tokenizer = json.loads(files["tokenizer.json"].read_text())
    vocabulary, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    kinds = [gguf.TokenType.CONTROL if one in special else gguf.TokenType.NORMAL for one in range(len(vocabulary))]
    writer.add_token_types(kinds)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    return writer, config, tokenizer["model"], sorted(vocabulary, key=vocabulary.get), names


def convert_smollm(files, target):
    """`files` has the paths of the repository's files, by name."""
    writer, config, tokenizer, tokens, names = _begin(files, target, gguf.MODEL_ARCH.LLAMA)
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads(files["tokenizer_config.json"].read_text())["chat_template"])
    for name, weight in _tensors(files["model.safetensors"]):
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, and transformers halves
            weight = weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        stored, kind = (gguf.quantize(weight, Q8_0), Q8_0) if weight.ndim == 2 else (weight, None)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored, raw_dtype=kind)
    finish(writer)


def convert_minilm(files, target):
    writer, config, _, tokens, names = _begin(files, target, gguf.MODEL_ARCH.BERT)
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_token_type_count(config["type_vocab_size"])
    writer.add_tokenizer_model("bert")
    writer.add_token_list(
        [one if re.fullmatch(r"\[.+]", one) else f"\u2581{one}".removeprefix("\u2581##") for one in tokens]
    )
    for name, weight in _tensors(files["model.safetensors"]):
        if not name.startswith("pooler."):
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), weight)
    finish(writer)
