"""Small random models and samples for the trainer's back end."""

import copy
import math
import random
from dataclasses import replace

from ng_core.protocol.weights import WeightsReport
from trainer_server.data.batching import TrainingSample

VOCABULARY = 50
_MIXED_WINDOWS = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
# Each one's family and settings. All take the fast path, in the engine and in the trainer.
ARCHITECTURES = {
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "mistral": ("mistral", {"sliding_window": 16}),
    "gemma2": ("gemma2", _MIXED_WINDOWS | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", _MIXED_WINDOWS | {"query_pre_attn_scalar": 12}),
    "granite": ("granite", {"logits_scaling": 4.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5}),
    "cohere": ("cohere", {"logit_scale": 0.5, "bos_token_id": 1, "eos_token_id": 2}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
}


def random_model(family="llama", settings=None):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
    rest = {"attention_dropout": 0.5, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(family, **sizes | heads | rest | (settings or {}))
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save_random_model(folder, tokenizer, family="llama", settings=None):
    import transformers

    random_model(family, settings).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    return folder


def save_uneven_model(folder, tokenizer, family, settings):
    """Its vocabulary can't be halved, and no norm or bias is at its first value, which would hide a mix-up."""
    import torch

    settings = {"vocab_size": 51} | settings
    save_random_model(folder, tokenizer, family, settings)
    model = random_model(family, settings)
    with torch.no_grad():
        for vector in (parameter for parameter in model.parameters() if parameter.dim() == 1):
            vector.add_(0.3 * torch.randn_like(vector))
    model.save_pretrained(folder)
    return folder


def policy_of(folder, **fields):
    return WeightsReport(model_name=str(folder), version=0, **fields)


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
            samples.append(TrainingSample(group, ids, positions, sampler, [temperature] * len(positions), advantages))
    samples.append(replace(samples[1], temperatures=[2] * len(samples[1].positions)))
    samples.append(replace(samples[2], advantages=[1] * len(samples[2].positions)))
    return [replace(sample, weight=1 / sum(len(s.positions) for s in samples)) for sample in samples]


def random_pairs():
    """Each chosen sample comes just before its rejected one."""
    samples = random_samples()[:5]
    pairs = [(samples[0], samples[1]), (samples[4], samples[3]), (samples[2], samples[3])]
    return [
        replace(sample, group=number, advantages=[sign] * len(sample.positions))
        for number, pair in enumerate(pairs)
        for sample, sign in zip(pair, (1, -1), strict=True)
    ]


def plain_logprobs(model, sample):
    import torch

    logits = model(input_ids=torch.tensor([sample.ids])).logits[0, [at - 1 for at in sample.positions]]
    every = (logits / torch.tensor(sample.temperatures)[:, None]).log_softmax(1)
    return every[range(len(every)), [sample.ids[at] for at in sample.positions]], -(every.exp() * every).sum(1)


def plain_copy(learner):
    model = copy.deepcopy(learner.backend.weights.model).eval()
    for module in model.modules():
        vars(module).pop("forward", None)  # Where activations are checkpointed.
    model.set_attn_implementation("eager")
    model.zero_grad()
    return model


def gradients_of(learner, mini_batches):
    import torch

    found, parameters = [], learner.backend.weights.parameters.values()
    hook = learner.backend.optimizer.register_step_pre_hook(
        lambda *_: found.append(torch.cat([parameter.grad.flatten() for parameter in parameters]))
    )
    metrics = learner.update(mini_batches, 1e-2, 0)
    hook.remove()
    return found, metrics


def assert_same_gradient(found, model, tolerance=1e-4):
    import torch

    expected = torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])
    assert (found - expected).norm() / expected.norm() < tolerance
