"""A tiny model that learns given sequences by heart."""

import math

from tests.support.clients.teacher import WINDOW

_WIDTH = 64
_MAX_EPOCHS = 500
# Well above one half, so that the right token stays the likeliest where a prompt holds a random call id.
_LEAST_PROBABILITY = 0.8


def save_pupil(folder, tokenizer, sequences=()):
    """Without sequences, its weights stay random."""
    import torch
    import transformers

    torch.manual_seed(0)
    torch.set_num_threads(1)
    sizes = {"hidden_size": _WIDTH, "intermediate_size": 2 * _WIDTH, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": WINDOW}
    vocabulary = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = transformers.LlamaConfig(**sizes, **heads, **vocabulary, tie_word_embeddings=True)
    model = transformers.LlamaForCausalLM(config)
    if sequences:
        _memorize(model.model, sequences)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _memorize(decoder, sequences):
    """For speed, only the tokens that occur get an embedding. The others' are zero, and so are their logits."""
    import torch

    distinct = sorted({(tuple(sequence.ids), tuple(sequence.loss_mask)) for sequence in sequences})
    used_ids = torch.tensor(sorted({id for ids, _ in distinct for id in ids}))
    all_embeddings = decoder.embed_tokens.weight.data
    embeddings = torch.nn.Parameter(all_embeddings[used_ids])
    parameters = [embeddings, *decoder.layers.parameters(), *decoder.norm.parameters()]
    optimizer = torch.optim.Adam(parameters, lr=2e-3, fused=True)

    def learn(ids, loss_mask):
        """Take a step and return True, unless the sequence is known already."""
        rows = torch.searchsorted(used_ids, torch.tensor(ids))
        sampled = torch.tensor(loss_mask).nonzero()[:, 0]
        hidden = decoder(inputs_embeds=embeddings[rows][None], use_cache=False).last_hidden_state[0, sampled - 1]
        # The added column stands for all other tokens together.
        logits = torch.nn.functional.pad(hidden @ embeddings.T, (0, 1), value=math.log(len(all_embeddings)))
        losses = torch.nn.functional.cross_entropy(logits, rows[sampled], reduction="none")
        if losses.max() < -math.log(_LEAST_PROBABILITY):
            return False
        optimizer.zero_grad()
        losses.mean().backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
        return True

    for _ in range(_MAX_EPOCHS):
        steps = sum(learn(*distinct[index]) for index in torch.randperm(len(distinct)))
        if not steps:
            all_embeddings.zero_()
            all_embeddings[used_ids] = embeddings.data
            return
    raise AssertionError(f"the sequences were not learnt in {_MAX_EPOCHS} epochs")
