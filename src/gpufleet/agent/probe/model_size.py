"""How large a model is, from its config and its weights' headers. The weights themselves are not read."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Collection, Iterable, Mapping

from ..core import trust
from ..core.common import Json
from .model_cache import cache_of, number, part, text_part
from .model_task import dimensions_of, task_of

if TYPE_CHECKING:
    from ..protocol import readings

Reader = Callable[[str, int], bytes]
"""Returns a file's first bytes, up to a count."""

HEADER_LIMIT = 100 << 20
_FIRST_READ = 256 << 10
_CAST_ON_LOAD = ("F64", "F32", "F16", "BF16")
# In the names of the tensors that say how to unpack others.
_BESIDE_WEIGHTS = ("scale", "zero_point", "g_idx", "shape")
_AUTO_CLASSES = ("AutoConfig", "AutoModel", "AutoModelForCausalLM", "AutoModelForSeq2SeqLM")


def _header(read: Reader, name: str) -> list[tuple[str, Json]]:
    start = read(name, _FIRST_READ)
    end = 8 + int.from_bytes(start[:8], "little")
    if end > HEADER_LIMIT:
        raise ValueError(f"{name} has no safetensors header")
    header = json.loads((start if end <= len(start) else read(name, end))[8:end])
    return [(key, tensor) for key, tensor in header.items() if key != "__metadata__"]


def _weight_files(files: Mapping[str, int | None], read: Reader) -> list[str]:
    """The ones that transformers would load."""
    for single in ("model.safetensors", "pytorch_model.bin"):
        if single in files:
            return [single]
        if f"{single}.index.json" in files:
            return sorted(set(json.loads(read(f"{single}.index.json", HEADER_LIMIT))["weight_map"].values()))
    return [name for name in files if name.endswith(".safetensors") and "/" not in name]


def _own_code(config: Json, tokenizer: Json, files: Collection[str]) -> readings.ModelSize:
    """auto_map names a class as module.Class, or as repository--module.Class if it is in another repository."""
    named = {name: place for name, place in part(config, "auto_map").items() if name in _AUTO_CLASSES}
    # A slow and a fast one. The oldest tokenizers have that pair in place of a map.
    pairs = (part(one, "auto_map").get("AutoTokenizer") or one.get("auto_map") for one in (tokenizer, config))
    tokenizers = [place for pair in pairs if isinstance(pair, list) for place in pair[:2] if place]
    modules = sorted({f"{str(place).rpartition('.')[0]}.py"[:200] for place in (*named.values(), *tokenizers)})
    absent = next((one for one in modules if one not in files), None)
    return {"own_classes": sorted(named), "own_code": modules, "absent_code": absent}


def _quantization(config: Json) -> tuple[str | None, int]:
    """The method as transformers names it, and the bits of a weight if that method may be unpacked."""
    given = part(config, "quantization_config") or part(part(config, "text_config"), "quantization_config")
    if not given:
        return None, 0
    if given.get("load_in_4bit") or given.get("load_in_8bit") or given.get("quant_method") == "bitsandbytes":
        return "bitsandbytes_8bit" if given.get("load_in_8bit") else "bitsandbytes_4bit", 0
    method = str(given.get("quant_method") or "")[:60]
    groups = [number(part(group, "weights"), "num_bits") for group in part(given, "config_groups").values()]
    return method, 4 if method == "mxfp4" else min(filter(None, groups), default=8)


def _shape(config: Json, tokenizer: Json, files: Collection[str]) -> readings.ModelSize:
    text, code = text_part(config), _own_code(config, tokenizer, files)
    return {
        "family": str(config["model_type"])[:100] if config.get("model_type") else None,
        "context": number(
            text, "max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length"
        ),
        "quantization": _quantization(config)[0],
        **code,
        **cache_of(text, own_code=bool(set(code["own_classes"]) - {"AutoConfig"})),
    }


def _weights(
    files: Mapping[str, int | None], read: Reader, config: Json, each: Callable[..., Iterable[Any]]
) -> readings.ModelSize:
    names, (method, bits) = _weight_files(files, read), _quantization(config)
    if not names:
        raise ValueError("it has no weights that transformers would load")
    if not names[0].endswith(".safetensors"):  # a pickle has no header, but holds little besides its weights
        stored = sum(files[name] or 0 for name in names)
        if not all(files[name] for name in names):
            raise ValueError("the sizes of its files are not known")
        if method is not None:
            return {"stored": stored, "packed": stored, "packed_parameters": stored * 8 // bits if bits else 0}
        width = 2 if "16" in str(config.get("torch_dtype") or config.get("dtype")) else 4
        return {"stored": stored, "parameters": stored // width}
    found: readings.ModelSize = {"stored": 0, "parameters": 0, "packed": 0, "packed_parameters": 0, "has_fp8": False}
    for key, tensor in (entry for header in each(lambda name: _header(read, name), names) for entry in header):
        size, shape = tensor["data_offsets"][1] - tensor["data_offsets"][0], tensor["shape"]
        if not all(isinstance(count, int) and 0 <= count < 2**48 for count in (size, *shape)) or len(shape) > 8:
            raise ValueError("a header of its weights is damaged")
        found["stored"] += size
        if tensor["dtype"] in _CAST_ON_LOAD:
            found["parameters"] += math.prod(shape)
            continue
        found["packed"] += size
        found["has_fp8"] |= tensor["dtype"] == "F8_E4M3"
        if bits and not any(word in key.rpartition(".")[2] for word in _BESIDE_WEIGHTS):
            found["packed_parameters"] += size if tensor["dtype"].startswith("F8") else size * 8 // bits
    return found


def _tokenizer_settings(files: Collection[str], read: Reader) -> Json:
    """They may list thousands of tokens, so they are read only where there is code for them to name."""
    has_code = "tokenizer_config.json" in files and any(name.endswith(".py") for name in files)
    return dict(json.loads(read("tokenizer_config.json", HEADER_LIMIT))) if has_code else {}


def measure(
    files: Mapping[str, int | None], read: Reader, each: Callable[..., Iterable[Any]] = map
) -> readings.ModelSize:
    """What could be learnt, with `error` for what could not. `each` is `map`, or one that works at once."""
    found: readings.ModelSize = {}
    try:
        config = json.loads(read("config.json", HEADER_LIMIT)) if "config.json" in files else {}
        found.update(_shape(config, _tokenizer_settings(files, read), files))
        found["task"] = task_of(config, files)
        found.update(_weights(files, read, config, each))
    except (OSError, ValueError) as error:
        found["error"] = str(error)
    except (LookupError, TypeError, AttributeError, RecursionError):
        found["error"] = "its config or its weights' headers are not as transformers writes them"
    return found


def of_files(paths: Mapping[str, Path]) -> readings.ModelSize:
    sizes = {name: path.stat().st_size for name, path in paths.items()}
    return measure(sizes, lambda name, count: trust.read(paths[name], count))


def purpose_of(folder: Path) -> tuple[str | None, int | None]:
    """A model's task and the size of its vectors, as far as its files tell."""

    def read(name: str) -> Any:
        return json.loads(trust.read(folder / name, trust.TEXT_LIMIT)) if (folder / name).exists() else None

    try:
        return task_of(read("config.json") or {}, os.listdir(folder)), dimensions_of(read)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None, None
