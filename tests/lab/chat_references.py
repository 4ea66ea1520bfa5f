"""Runs in a stack: chat_references.py SMOLLM FOLDER CHATS. It builds a tiny model, and asks transformers."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from fastchat.model.model_adapter import get_model_adapter
from template_choice import guess, is_made_for
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from worker_prompts import Prompter

smollm, tiny, asked = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
# Like Gemma's: it writes the BOS that the tokenizer adds too, is strict about roles, and ends a turn with no EOS.
STRICT = """{{ bos_token }}{% for message in messages %}
{%- if message.role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}
{%- if (message.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Roles must alternate') }}{% endif %}
{{- message.name or message.role }}: {{ message.content }}<end_of_turn>{% endfor %}
{%- if add_generation_prompt %}assistant:{% endif %}"""


def build_tiny():
    tokenizer = AutoTokenizer.from_pretrained(smollm, chat_template=STRICT)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|im_start|> $A", None, [("<|im_start|>", 1)])
    tokenizer.add_tokens(["<end_of_turn>"])
    tokenizer.save_pretrained(tiny)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(**sizes, vocab_size=len(tokenizer), max_position_embeddings=64, initializer_range=1)
    model = AutoModelForCausalLM.from_config(config)
    model.generation_config.eos_token_id = [2, 500]
    model.save_pretrained(tiny)
    assert AutoTokenizer.from_pretrained(tiny)("a").input_ids[0] == 1


def answers(folder, chats):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    for messages, limit in chats:
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        new = model.generate(prompt, do_sample=False, max_new_tokens=limit or 64 - prompt.shape[1])[
            0, prompt.shape[1] :
        ]
        text = tokenizer.decode(new, skip_special_tokens=True)
        yield {"prompt": list(map(tokenizer.decode, prompt[0])), "text": text, "tokens": len(new)}


def prompted(name, kind="llama", vocabulary=32000, own=STRICT, named=False, required=False):
    """What a worker tells of a model of that name with that chat template, and its prompt for "Hi"."""
    adapter, folder = get_model_adapter(name), Path(tiny).with_name("variant")
    conv, tokenizer = guess(adapter, name), AutoTokenizer.from_pretrained(tiny)
    tokenizer.chat_template = own
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    tokenizer.save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.bos_token_id = 0  # as FastChat's loader for Qwen does
    worker = SimpleNamespace(
        conv=conv, tokenizer=tokenizer, context_len=64, model=None, count_token=lambda _: {"count": 1}
    )
    made_for = is_made_for(conv.name, adapter, name, SimpleNamespace(model_type=kind, vocab_size=vocabulary))
    try:
        prompter = Prompter(worker, named, made_for, required)
    except SystemExit as stop:
        return {"fault": stop.code}
    prompt = prompter.prompt({"messages": [{"role": "user", "content": "Hi"}]})["params"]["prompt"]
    return {"template": prompter.description, "fault": prompter.fault, "prompt": prompt}


build_tiny()
found = {"smollm": list(answers(smollm, asked["smollm"])), "tiny": list(answers(tiny, asked["tiny"]))}
print(json.dumps(found | {"choices": [prompted(**one) for one in asked["choices"]]}))
