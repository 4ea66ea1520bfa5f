"""A tiny model with code of its own, which continues the alphabet. Its variants have the faults of published ones."""

import json
import struct

SAMPLE = {"prompt": "abc", "expect": "defgh"}
SIZE, END = 128, 3
CONFIGURATION = """\
from transformers import PretrainedConfig

class AlphabetConfig(PretrainedConfig):
    model_type = "alphabet"
"""
MODELING = """\
import os
import torch
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from .configuration_alphabet import AlphabetConfig
{imports}
try:
    import xformers
except ImportError:
    pass

assert os.getuid(), "run as root"

class AlphabetForCausalLM(PreTrainedModel):
    config_class = AlphabetConfig

    def __init__(self, config):
        super().__init__(config)
        self.table = torch.nn.Embedding(config.vocab_size, config.vocab_size)

    def forward(self, input_ids, past_key_values=None, use_cache=None):
        {step}
        return CausalLMOutputWithPast(logits=self.table(input_ids), past_key_values=((input_ids,),))
"""
TOKENIZATION = """\
from transformers import PreTrainedTokenizer

class AlphabetTokenizer(PreTrainedTokenizer):
    def __init__(self, **options):
        {first}
        {second}

    vocab_size = property(lambda self: len(self.sp_model))

    def get_vocab(self):
        return {{letter: number for number, letter in enumerate(self.sp_model)}}

    def _tokenize(self, text):
        return list(text)

    def _convert_token_to_id(self, token):
        return min(ord(token), 127)

    def _convert_id_to_token(self, number):
        return self.sp_model[number]

    def convert_tokens_to_string(self, tokens):
        return "".join(tokens)
"""
START = ("self.sp_model = list(map(chr, range(128)))", "super().__init__(**options)")


def _weights():
    following = [END if letter == ord("z") else (letter + 1) % SIZE for letter in range(SIZE)]
    table = struct.pack(f"{SIZE**2}f", *(30.0 * (one == right) for right in following for one in range(SIZE)))
    entries = {"table.weight": {"dtype": "F32", "shape": [SIZE, SIZE], "data_offsets": [0, len(table)]}}
    text = json.dumps(entries | {"__metadata__": {"format": "pt"}}).encode()
    return len(text).to_bytes(8, "little") + text + table


def files(imports="", step="pass", old_tokenizer=False, written_for="4.29.2", **more):
    """With `old_tokenizer` it loads its vocabulary after its base class, as Baichuan2's did."""
    classes = {
        "AutoConfig": "configuration_alphabet.AlphabetConfig",
        "AutoModelForCausalLM": "modeling_alphabet.AlphabetForCausalLM",
    }
    config = {"architectures": ["AlphabetForCausalLM"], "model_type": "alphabet", "auto_map": classes}
    config |= {"vocab_size": SIZE, "eos_token_id": END, "tie_word_embeddings": False, "num_hidden_layers": 1}
    tokenizer = {"auto_map": {"AutoTokenizer": ["tokenization_alphabet.AlphabetTokenizer", None]}}
    first, second = reversed(START) if old_tokenizer else START
    texts = {
        "config.json": json.dumps(config | {"transformers_version": written_for}),
        "tokenizer_config.json": json.dumps(tokenizer | {"eos_token": chr(END)}),
        "configuration_alphabet.py": CONFIGURATION,
        "modeling_alphabet.py": MODELING.format(imports=imports, step=step),
        "tokenization_alphabet.py": TOKENIZATION.format(first=first, second=second),
        **{f"{name}.py": text for name, text in more.items()},
    }
    return {name: text.encode() for name, text in texts.items()} | {"model.safetensors": _weights()}


CHATGLM_LOOP = """
    def stream_generate(self, input_ids, max_length, **options):
        while input_ids.shape[1] < max_length and input_ids[0, -1] != self.config.eos_token_id:
            input_ids = torch.cat([input_ids, self.table(input_ids[:, -1:]).argmax(-1)], 1)
            yield input_ids
"""
CHATGLM_CHAT = """
    def build_chat_input(self, query, history=None, role="user"):
        return self([query.strip().lower()], return_tensors="pt")
"""


def like_chatglm3():
    """With the two methods that FastChat calls of ChatGLM3's code."""
    found = files()
    found["config.json"] = found["config.json"].replace(b"AutoModelForCausalLM", b"AutoModel")
    found["modeling_alphabet.py"] = found["modeling_alphabet.py"].replace(b"os.getuid()", b"1") + CHATGLM_LOOP.encode()
    found["tokenization_alphabet.py"] += CHATGLM_CHAT.encode()
    return found
