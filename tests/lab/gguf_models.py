"""GGUF files for tests: small real models, converted here since conda-forge has no converter, and hollow ones."""

import json
import math
import os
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


def hollow(path, architecture, keys, tensors, kind="F16", parts=1, vocabulary=0):
    """A sparse file whose weights are all 0, so of any size. `tensors` has their shapes. Return its first part."""
    most = math.ceil(len(tensors) / parts) * (parts > 1)
    writer, kinds = gguf.GGUFWriter(path, architecture, split_max_tensors=most), gguf.GGUFValueType
    for key, value in keys.items():
        name = key if key.startswith("general.") else f"{architecture}.{key}"
        writer.add_key_value(name, value, kinds.UINT32 if type(value) is int else kinds.get_type(value))
    if vocabulary:
        tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        writer.add_tokenizer_model("llama")
        writer.add_token_list([*tokens, *(f"word{number}" for number in range(len(tokens), vocabulary))])
    for name, shape in tensors.items():
        stored = gguf.GGMLQuantizationType[kind if name.endswith(".weight") and shape[1:] and shape[-1] > 4 else "F32"]
        block, size = gguf.GGML_QUANT_SIZES[stored]
        writer.add_tensor_info(name, shape, np.dtype(np.float32), math.prod(shape) // block * size, stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    files = writer.format_shard_names(path)
    for file, infos in zip(files, writer.tensors, strict=True):
        sizes = [file.stat().st_size, *(info.nbytes for info in infos.values())]
        os.truncate(file, sum(writer.ggml_pad(size, writer.data_alignment) for size in sizes))
    return files[0]


def decoder(layers=32, width=4096, heads=32, kv_heads=8, inner=14336, vocabulary=128256, norms=(), **keys):
    """The keys and tensors of a Llama: by default Llama 3 8B. `keys` have __ for a dot."""
    cached = width // heads * kv_heads
    block = {"attn_q": (width, width), "attn_k": (cached, width), "attn_v": (cached, width)}
    block |= {"attn_output": (width, width), "ffn_gate": (inner, width), "ffn_up": (inner, width)}
    block |= {"ffn_down": (width, inner), "attn_norm": (width,), "ffn_norm": (width,), **dict(norms)}
    tensors = {"token_embd.weight": (vocabulary, width), "output_norm.weight": (width,)}
    tensors |= {f"blk.{layer}.{name}.weight": shape for layer in range(layers) for name, shape in block.items()}
    tensors["output.weight"] = (vocabulary, width)
    shape = {"block_count": layers, "context_length": 8192, "embedding_length": width, "feed_forward_length": inner}
    shape |= {"attention.head_count": heads, "attention.head_count_kv": kv_heads}
    shape["attention.layer_norm_rms_epsilon"] = 1e-5
    return shape | {key.replace("__", "."): value for key, value in keys.items()}, tensors


def tiny(**changes):
    return decoder(**{"layers": 2, "width": 64, "heads": 2, "kv_heads": 1, "inner": 64, "vocabulary": 320} | changes)
