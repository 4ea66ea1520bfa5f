"""Whether FastChat has a conversation template for a model. It guesses by parts of the name, and always finds one."""

import re
from typing import Any

from fastchat.conversation import get_conv_template
from fastchat.model.model_adapter import BaseModelAdapter

# What it falls back to. The first begins each chat with an example, of 400 tokens, about a birthday party.
GENERIC = ("one_shot", "zero_shot")
# Of the chat models that FastChat 0.2.36 knows. A later one may bear an old name, as DeepSeek-R1-Distill-Qwen does.
MODEL_TYPES = {
    *("llama", "mistral", "mixtral", "falcon", "RefinedWeb", "RefinedWebModel", "mpt", "bloom", "gptj", "gpt_neox"),
    *("gpt_bigcode", "qwen", "internlm", "aquila", "Yi"),
}
# FastChat knows every generation of these. For the first two it has loops that are written for its own templates.
ALWAYS_KNOWN = ("chatglm", "yuan", "baichuan")
# Llama 3 and Mistral NeMo kept their model types, and changed their vocabularies and prompts.
LATER_VOCABULARY = 128_000


class Words(str):
    """A name that holds only whole words: "prompt" has no "mpt", nor "Qwen3" a "qwen"."""

    def lower(self) -> "Words":
        return Words(super().lower())

    def __contains__(self, part: object) -> bool:
        word = str(part)
        end = r"(?![^\W_])" if word[-1:].isalnum() else ""
        return bool(re.search(rf"(?<![^\W_]){re.escape(word)}{end}", self))


def guess(adapter: Any, path: str) -> Any:
    """FastChat's, but without the example where the adapter names no template."""
    names_none = type(adapter).get_default_conv_template is BaseModelAdapter.get_default_conv_template
    return get_conv_template("zero_shot") if names_none else adapter.get_default_conv_template(path)


def is_made_for(template: str, adapter: Any, model: str, config: Any) -> bool:
    """`adapter` is what FastChat chose for `model`, a hub id or a folder, and `template` is that adapter's."""
    name, kind = model.rstrip("/").rpartition("/")[2], getattr(config, "model_type", None)
    later = kind in ("llama", "mistral") and config.vocab_size >= LATER_VOCABULARY
    known = kind in ALWAYS_KNOWN or (kind in MODEL_TYPES and not later and bool(adapter.match(Words(name))))
    return known and template not in GENERIC
