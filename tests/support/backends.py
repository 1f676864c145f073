"""Small random models and samples for the trainer's back end."""

import math
import random
from dataclasses import replace

from trainer_server.data.batching import Sample

VOCABULARY = 50


def save_random_model(folder, tokenizer, family="llama", settings=None):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
    rest = {"attention_dropout": 0.5, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(family, **sizes | heads | rest | (settings or {}))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    return folder


def random_samples():
    """A common system prompt, repeated sequences, several turns, long replies, and a group without advantage."""
    chance, samples = random.Random(0), []

    def tokens(count):
        return chance.choices(range(VOCABULARY), k=count)

    system = tokens(6)
    for group, (lengths, temperature) in enumerate([([1, 5, 9], 1), ([2, 4], 1), ([300, 280, 3], 0.5)]):
        prompt = system + tokens(7)
        for length in lengths:
            ids = prompt + tokens(length + 8)
            positions = [*range(len(prompt), len(prompt) + length), *([len(ids) - 3, len(ids) - 2] * (length > 1))]
            advantages = [0 if group == 1 else chance.gauss(0, 1) for _ in positions]
            sampler = [-math.log(VOCABULARY) + chance.gauss(0, 1) for _ in positions]
            samples.append(Sample(group, ids, positions, sampler, [temperature] * len(positions), advantages))
    samples.append(replace(samples[1], temperatures=[2] * len(samples[1].positions)))
    samples.append(replace(samples[2], advantages=[1] * len(samples[2].positions)))
    return [replace(sample, weight=1 / sum(len(s.positions) for s in samples)) for sample in samples]
