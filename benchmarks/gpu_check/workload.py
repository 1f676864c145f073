"""The reference step, models of real shapes with random weights, and the least time that a card could take."""

import math
import random
import time
from dataclasses import dataclass
from pathlib import Path

KV_HEADS, CHANNELS = 8, 128
SPECIAL_WORDS = ["<unknown>", "<end>", "<user>", "<assistant>"]
TEMPLATE = "{% for message in messages %}<user> {{ message.content }} {% endfor %}<assistant>"


@dataclass(frozen=True)
class Workload:
    """A Qwen3 model, and a step on it."""

    name: str
    hidden: int
    mlp: int
    layers: int
    heads: int
    lora: bool
    vocabulary: int = 151936
    groups: int = 16
    group_size: int = 8
    prompt_tokens: int = 230
    reply_tokens: int = 512

    @property
    def parameters(self) -> int:
        attention = 2 * self.hidden * (self.heads + KV_HEADS) * CHANNELS
        return self.layers * (attention + 3 * self.hidden * self.mlp) + self.vocabulary * self.hidden

    def floor(self, card: "Card") -> tuple[float, float]:
        """Seconds to sample and to update, in a type of two bytes.

        Each decoding step reads the weights and each distinct cached token once. The update takes 6 FLOP for each
        parameter and distinct token, or 4 with LoRA.
        """
        prompts, replies = self.groups * self.prompt_tokens, self.groups * self.group_size * self.reply_tokens
        token_bytes = self.layers * 2 * KV_HEADS * CHANNELS * 2
        read = self.reply_tokens * (2 * self.parameters + token_bytes * (prompts + replies / 2))
        arithmetic = (4 if self.lora else 6) * self.parameters * (prompts + replies)
        return read / card.bytes_per_second, arithmetic / card.flops

    def prompts(self, steps: int) -> list[str]:
        """The template adds two tokens to each."""
        chance, ids = random.Random(0), range(len(SPECIAL_WORDS), self.vocabulary)
        return [" ".join(map(word, chance.choices(ids, k=self.prompt_tokens - 2))) for _ in range(steps * self.groups)]


WORKLOADS = {
    "0.6B": Workload("Qwen3-0.6B, all weights", 1024, 3072, 28, 16, lora=False),
    "4B": Workload("Qwen3-4B, LoRA", 2560, 9728, 36, 32, lora=True),
    "tiny": Workload("A tiny Qwen3, LoRA", 32, 64, 2, 8, True, 500, 2, 4, 20, 16),
}


@dataclass(frozen=True)
class Card:
    name: str
    bytes_per_second: float
    flops: float


def word(id: int) -> str:
    """One in four has an e, which is what the reward counts."""
    return f"{'aeio'[id % 4]}{id}"


def measure_card(device_name: str) -> Card:
    import torch

    from trainer_server.learner import matmul_flops

    device, on_gpu = torch.device(device_name), device_name == "cuda"
    source = torch.zeros(2**30 if on_gpu else 2**26, dtype=torch.uint8, device=device)
    target, best = torch.empty_like(source), math.inf
    for _ in range(10):
        started = time.perf_counter()
        # Reading a value waits for the device.
        target.copy_(source)[0].item()
        best = min(best, time.perf_counter() - started)
    flops = matmul_flops(device, torch.bfloat16 if on_gpu else torch.float32)
    name = torch.cuda.get_device_name() if on_gpu else "the CPU"
    return Card(f"{name}, torch {torch.__version__}", 2 * source.nbytes / best, flops)


def save_model(workload: Workload, folder: Path, device: str) -> None:
    import tokenizers
    import torch
    import transformers

    words = SPECIAL_WORDS + [word(id) for id in range(len(SPECIAL_WORDS), workload.vocabulary)]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({text: id for id, text in enumerate(words)}, words[0]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "<end>", "pad_token": "<end>", "chat_template": TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)
    config = transformers.Qwen3Config(
        vocab_size=workload.vocabulary,
        hidden_size=workload.hidden,
        intermediate_size=workload.mlp,
        num_hidden_layers=workload.layers,
        num_attention_heads=workload.heads,
        num_key_value_heads=KV_HEADS,
        head_dim=CHANNELS,
        max_position_embeddings=40960,
        tie_word_embeddings=True,
        eos_token_id=words.index("<end>"),
    )
    torch.manual_seed(0)
    transformers.utils.logging.disable_progress_bar()
    with torch.device(device):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
