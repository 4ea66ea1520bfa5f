"""Injects DeepSpeed's kernels into a tiny BLOOM with random weights, and compares it with the plain model.

inject.py cuda    with transformer_inference, in float16
inject.py cpu     with the PyTorch code that DeepSpeed has for accelerators without that op
"""

import copy
import json
import sys

import deepspeed
import torch
from deepspeed.ops.transformer.inference.op_binding.base import BaseOp
from transformers import BloomConfig, BloomForCausalLM

PROMPT, STEPS = 16, 8
device = sys.argv[1]
if device == "cpu":
    BaseOp.inference_module = object()  # it has no function, so each falls back

torch.manual_seed(0)
plain = BloomForCausalLM(BloomConfig(vocab_size=512, hidden_size=256, n_layer=2, n_head=4, initializer_range=0.1))
dtype = torch.float32 if device == "cpu" else torch.float16
engine = deepspeed.init_inference(copy.deepcopy(plain.eval()), dtype=dtype, replace_with_kernel_inject=True)
prompt = torch.randint(4, 512, (1, PROMPT)).to(device)
told = {"do_sample": False, "max_new_tokens": STEPS, "eos_token_id": None, "attention_mask": torch.ones_like(prompt)}
made = engine.generate(prompt, return_dict_in_generate=True, output_scores=True, **told)
# The plain model reads what the injected one wrote, so that rounding cannot send the two different ways.
with torch.no_grad():
    right = plain(made.sequences.cpu()).logits[0, PROMPT - 1 : -1]
gap = (torch.cat(made.scores).float().cpu() - right).abs().max() / right.abs().max()
layers = sorted({type(layer).__name__ for layer in engine.module.transformer.h})
print("\ninjected", json.dumps({"layers": layers, "steps": len(made.scores), "gap": float(gap)}))
