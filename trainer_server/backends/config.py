"""The trainer's fields for its optimizer, and for where and how its back end computes."""

import math
from typing import Annotated, Literal

from pydantic import Field

from ng_core.config.schema import Count, Operational, Positive, Section, Whole
from trainer_server.backends.megatron.config import MegatronLayout
from trainer_server.backends.tinker.config import TinkerSettings
from trainer_server.policy_config import NonNegative

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerConfig(Section):
    learning_rate: NonNegative = Field(
        default=1e-6,
        description="AdamW's learning rate at the end of the warm-up. LoRA and `embodied` need a higher one than "
        "training all of a language model does.",
    )
    warmup_steps: Whole = Field(default=0, description="Steps over which the learning rate rises linearly.")
    learning_rate_schedule: Literal["constant", "linear", "cosine"] = Field(
        default="constant",
        description="After the warm-up the rate stays `constant`, or falls along a `linear` or `cosine` curve that "
        "reaches `min_learning_rate` at `max_steps`.",
    )
    min_learning_rate: NonNegative = Field(default=0, description="Where a falling learning rate ends.")
    adam_betas: tuple[Beta, Beta] = Field(
        default=(0.9, 0.999),
        description="The decay rates of AdamW's means of the gradient and of its square. Each is below 1.",
    )
    weight_decay: NonNegative = Field(default=0, description="AdamW's weight decay, on all trained parameters.")
    max_grad_norm: Positive | None = Field(
        default=1, description="The gradient is scaled down to at most this norm. `null` turns that off."
    )

    def learning_rate_at(self, step: int, max_steps: int) -> float:
        """Return the rate of the update that follows this many finished steps."""
        if step < self.warmup_steps:
            return self.learning_rate * (step + 1) / (self.warmup_steps + 1)
        if self.learning_rate_schedule == "constant":
            return self.learning_rate
        progress = (step - self.warmup_steps) / (max_steps - self.warmup_steps)
        left = 1 - progress if self.learning_rate_schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.min_learning_rate + left * (self.learning_rate - self.min_learning_rate)


class BackendConfig(Section):
    backend: Annotated[Literal["torch", "megatron", "tinker"], Operational] = Field(
        default="torch",
        description="What computes the gradient: transformers' models in `torch`, with FSDP2 on several ranks; "
        "`megatron`, which needs that extra; or the service `tinker`, with a `tinker_model` as the policy.",
    )
    megatron: Annotated[MegatronLayout, Operational] = Field(
        default_factory=MegatronLayout,
        description="With that back end, how the model is split over the ranks. A run resumes under another layout.",
    )
    tinker: Annotated[TinkerSettings, Operational] = Field(
        default_factory=TinkerSettings, description="How `backend: tinker` reaches its service."
    )
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), Operational] = Field(
        default="auto",
        description="`cpu`, `cuda` or `cuda:N`; `auto` is a GPU if there is one. Several ranks take no N, so choose "
        "their GPUs with CUDA_VISIBLE_DEVICES.",
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto",
        description="The type that a language model computes in; `auto` is bfloat16 on a GPU, else float32. What is "
        "trained is kept in float32, and float16 has loss scaling.",
    )
    activation_checkpointing: Annotated[bool | Literal["auto"], Operational] = Field(
        default="auto",
        description="Saves memory by computing activations again in the backward pass. `auto` does so if a GPU "
        "otherwise has no room for 4,096 tokens, or for the longest sequence.",
    )
    micro_batch_tokens: Annotated[Count | Literal["auto"], Operational] = Field(
        default="auto",
        description="Tokens in one pass, which does not change the gradient; a longer sequence stays whole. `auto` is "
        "as many as fit a GPU's free memory, up to 16,384, and 1,024 to 4,096 on a CPU.",
    )
    compile: Annotated[bool | Literal["auto"], Operational] = Field(
        default="auto",
        description="Compiles the layers and the head, which needs a C compiler; `auto` does so on a GPU. Several "
        "ranks never compile them.",
    )
    threads: Annotated[Count | None, Operational] = Field(
        default=None,
        description="torch's threads with `embodied`; one if unset. A language model follows OMP_NUM_THREADS instead.",
    )
    max_logprob_gap: Annotated[Positive | Literal["auto"] | None, Operational] = Field(
        default="auto",
        description="The run stops if the sampler's log-probs differ from the trainer's by more than this a token, on "
        "average and under the same weights; `null` turns that off. `auto` is 0.01 in float32, 0.05 in float16 and 0.2 "
        "in bfloat16, by the coarser of the two sides, times 1 + 4 / √n for n tokens.",
    )
