"""Test-only vLLM platform plugin: plain PyTorch in place of the compiled CPU kernels the PyPI wheel lacks.

Causal decoder models only; no speculative decoding, sliding window or logit bias.
"""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


def op(fn):
    setattr(torch.ops._C, fn.__name__, fn)


def spans(idx, starts):
    s = starts.tolist()
    return [(i, r, s[i], s[i + 1]) for i, r in enumerate(idx.tolist()) if r >= 0]


@op
def init_cpu_memory_env(nodes):
    pass


@op
def gather_block_table_cpu(table, out, idx, num_blocks, padded):
    for i, r in enumerate(idx.tolist()):
        out[i, : num_blocks[r]] = table[r, : num_blocks[r]]


@op
def compute_slot_mapping_cpu(table, slots, idx, starts, pos, size, enabled, pad):
    slots.fill_(pad)
    for _, r, a, b in spans(idx, starts) if enabled else ():
        slots[a:b] = table[r, pos[a:b] // size] * size + pos[a:b] % size


@op
def prepare_prefill_inputs_cpu(ids, upcoming, idx, starts, tokens, prefill_len, done):
    for _, r, a, b in spans(idx, starts):
        if (n := int(done[r])) < prefill_len[r]:
            ids[a:b] = tokens[r, n : n + b - a]


@op
def prepare_pos_seq_lens_cpu(idx, starts, done, pos, seq_lens):
    seq_lens.zero_()
    for i, r, a, b in spans(idx, starts):
        pos[a:b] = done[r] + torch.arange(b - a)
        seq_lens[i] = done[r] + b - a


@op
def prepare_mrope_positions_cpu(out, of_prompts, delta, idx, starts, prefill_len, done):
    axes = len(out)
    for _, r, a, b in spans(idx, starts):
        plain = done[r] + torch.arange(b - a)
        out[:, a:b] = of_prompts[r * axes : (r + 1) * axes, plain] if done[r] < prefill_len[r] else plain + delta[r]


@op
def combine_sampled_and_draft_tokens_cpu(ids, idx, last, starts, seq_lens, prefill_len, *_):
    for i, r, _a, b in spans(idx, starts):
        if seq_lens[i] > prefill_len[r]:
            ids[b - 1] = int(last[r])
    return starts[1 : len(idx) + 1].long() - 1


@op
def post_update_cpu(idx, done, last, counts, sampled, n_sampled, n_rejected, starts, tokens, total):
    for i, r, a, b in spans(idx, starts):
        for t in sampled[i, : n_sampled[i]].tolist():
            last[r] = tokens[r, total[r]] = t
            total[r] += 1
            if counts is not None:
                counts[r, t] += 1
        done[r] += b - a - n_rejected[i]


@op
def gumbel_sample_cpu(logits, idx, temperature, seeds, pos, apply_temperature, *_):
    out = logits.argmax(-1)
    for i, r in enumerate(idx.tolist()):
        if t := float(temperature[r]):
            g = torch.Generator().manual_seed(hash((int(seeds[r]), int(pos[i]))))
            probs = (logits[i].float() / (t if apply_temperature else 1)).softmax(-1)
            out[i] = torch.multinomial(probs, 1, generator=g)
    return out


@op
def get_prompt_logprobs_token_ids_cpu(n, starts, idx, done, tokens):
    out = torch.zeros(n, dtype=torch.long)
    for _, r, a, b in spans(idx, starts):
        following = tokens[r, done[r] + 1 : done[r] + 1 + b - a]
        out[a : a + len(following)] = following
    return out


def write_kv(key, value, k_cache, v_cache, slots, *_, **__):
    rows = (slots >= 0).nonzero()[:, 0]
    block, offset = slots[rows] // k_cache.shape[2], slots[rows] % k_cache.shape[2]
    k_cache[block, :, offset], v_cache[block, :, offset] = key[rows], value[rows]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    s = query_start_loc.tolist()
    for a, b, n, blocks in zip(s, s[1:], seq_lens.tolist(), block_table, strict=False):
        blocks = blocks[: -(-n // key_cache.shape[2])]
        k, v = (c[blocks].transpose(0, 1).flatten(1, 2)[None, :, :n] for c in (key_cache, value_cache))
        mask = torch.ones(b - a, n, dtype=torch.bool).tril(n - (b - a))
        q = query[a:b].transpose(0, 1)[None]
        o = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        output[a:b] = o[0].transpose(0, 1)


class PlainCpu(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # selects vLLM's own runner that needs no Triton

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        from vllm import _cpu_ops

        _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
        _cpu_ops.cpu_attn_reshape_and_cache = write_kv
        _cpu_ops.cpu_attention_with_kv_cache = attend
        return super().get_attn_backend_cls(*args, **kwargs)
