"""vLLM's CPU worker, with kernels in plain torch. It leans on private names of the release that is locked."""

import torch
import torch.nn.functional as F
from vllm import _cpu_ops as ops
from vllm.v1.worker.cpu_worker import CPUWorker as Worker  # noqa: F401

torch.ops._C.init_cpu_memory_env = lambda nodes: None


def kernel(function):
    setattr(ops, function.__name__, function)


def spans(requests, starts):
    starts = starts.tolist()
    return [(i, r, starts[i], starts[i + 1]) for i, r in enumerate(requests.tolist())]


@kernel
def gather_block_table_cpu(table, out, requests, counts, padded):
    for i, r in enumerate(requests.tolist()):
        out[i, : counts[r]] = table[r, : counts[r]]


@kernel
def compute_slot_mapping_cpu(table, slots, requests, starts, positions, size, enabled, pad):
    slots.fill_(pad)
    for _, r, a, b in spans(requests, starts):
        slots[a:b] = table[r, positions[a:b] // size] * size + positions[a:b] % size


@kernel
def prepare_prefill_inputs_cpu(ids, following, requests, starts, tokens, prefill, computed):
    for _, r, a, b in spans(requests, starts):
        if computed[r] < prefill[r]:
            ids[a:b] = tokens[r, computed[r] : computed[r] + b - a]


@kernel
def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for i, r, a, b in spans(requests, starts):
        lengths[i] = computed[r] + b - a
        positions[a:b] = torch.arange(b - a) + computed[r]


@kernel
def combine_sampled_and_draft_tokens_cpu(ids, requests, last, starts, lengths, prefill, *_):
    for i, r, _, b in spans(requests, starts):
        if lengths[i] > prefill[r]:
            ids[b - 1] = last[r].item()
    return starts[1 : len(requests) + 1].long() - 1


@kernel
def post_update_cpu(requests, computed, last, counts, sampled, taken, rejected, starts, tokens, total):
    for i, r in enumerate(requests.tolist()):
        if r < 0:
            continue
        if taken[i]:
            last[r] = tokens[r, total[r]] = token = sampled[i, 0].item()
            total[r] += 1
            if counts is not None:
                counts[r, token] += 1
        computed[r] += (0 if starts is None else starts[i + 1] - starts[i]) - rejected[i]


@kernel
def gumbel_sample_cpu(logits, requests, temperature, seeds, positions, scale, *_):
    heat = temperature[requests][:, None]
    noise = -torch.empty_like(logits).exponential_().log()
    return (logits + noise * (heat if scale else heat > 0)).argmax(-1)


@kernel
def cpu_attn_get_scheduler_metadata(**_):
    return None


@kernel
def cpu_attn_reshape_and_cache(key, value, keys, values, slots, isa, **_):
    size, used = keys.shape[2], (slots >= 0).nonzero()[:, 0]
    keys[slots[used] // size, :, slots[used] % size] = key[used]
    values[slots[used] // size, :, slots[used] % size] = value[used]


@kernel
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, causal, block_table, **_
):
    for i, n, a, b in spans(seq_lens, query_start_loc):
        blocks = block_table[i, : -(-n // key_cache.shape[2])]
        k, v = (c[blocks].transpose(0, 1).flatten(1, 2)[None, :, :n] for c in (key_cache, value_cache))
        mask = torch.ones(b - a, n, dtype=torch.bool).tril(n - (b - a)) if causal else None
        found = F.scaled_dot_product_attention(
            query[a:b].transpose(0, 1)[None], k, v, mask, scale=scale, enable_gqa=True
        )
        output[a:b] = found[0].transpose(0, 1)


def encoder_slots(starts, positions, table, slots, size):
    compute = ops.compute_slot_mapping_cpu
    compute(table, slots, torch.arange(len(table)), starts, positions, size, True, -1)


torch.ops._C.compute_slot_mapping_kernel_impl = encoder_slots
