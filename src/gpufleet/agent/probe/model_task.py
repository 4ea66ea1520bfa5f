"""What a model is for, as its files say. Workers get a copy of this module, so it imports no other of ours."""

from __future__ import annotations

from typing import Any, Callable, Collection

GENERATE, EMBED = "generate", "embed"
# sentence-transformers' list of the steps from text to vector.
MODULES = "modules.json"
_GENERATING_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_ENCODERS = ("Model", "ForMaskedLM", "ForPreTraining")
# Their head is their input embedding, so their checkpoints often name only the base class.
_TIED_DECODERS = ("bloom", "gpt2", "opt")


def task_of(config: dict[str, Any], files: Collection[str]) -> str | None:
    """None for a model that is made for neither, such as a classifier, or whose config does not tell."""
    if MODULES in files:
        return EMBED
    classes = [str(name) for name in config.get("architectures") or []]
    if (
        any(name.endswith(_GENERATING_HEADS) for name in classes)
        or {"AutoModelForCausalLM", "AutoModelForSeq2SeqLM"} & set(config.get("auto_map") or ())
        or "adapter_config.json" in files
    ):
        return GENERATE
    if any(name.endswith(_ENCODERS) for name in classes):
        return GENERATE if config.get("model_type") in _TIED_DECODERS else EMBED
    return None


def pooling_modes(pooling: dict[str, Any]) -> list[str]:
    """In the order in which sentence-transformers joins their vectors."""
    named = pooling.get("pooling_mode")
    if named:
        return [named] if isinstance(named, str) else list(named)
    flags = {
        "cls": "cls_token",
        "max": "max_tokens",
        "mean": "mean_tokens",
        "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
        "weightedmean": "weightedmean_tokens",
        "lasttoken": "lasttoken",
    }
    return [mode for mode, flag in flags.items() if pooling.get(f"pooling_mode_{flag}", mode == "mean")]


def modules_of(read: Callable[[str], Any]) -> list[tuple[str, str]]:
    """Each step's class and folder. `read` parses a JSON file of the model, and gives None for one that it lacks."""
    return [(module["type"].rpartition(".")[2], module["path"] or ".") for module in read(MODULES) or []]


def dimensions_of(read: Callable[[str], Any]) -> int | None:
    """How many values its vectors have."""
    config = read("config.json") or {}
    size = next((config[key] for key in ("hidden_size", "d_model", "dim", "n_embd") if key in config), 0)
    for kind, folder in modules_of(read):
        if kind == "Pooling":
            size *= len(pooling_modes(read(f"{folder}/config.json") or {}))
        elif kind == "Dense":
            size = read(f"{folder}/config.json")["out_features"]
    return int(size) or None
