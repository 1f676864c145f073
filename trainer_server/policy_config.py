"""The trainer's fields that say which policy is trained. The other parts of its config build on these."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ng_core.config.schema import Count, ModelRef, Positive, Section

NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]


def block_or_switch(value: Any) -> Any:
    """Read `true` as a block with its defaults, and `false` as no block."""
    if isinstance(value, bool):
        return {} if value else None
    return value


class Lora(Section):
    rank: Count = Field(default=16, description="The rank of each layer's pair of matrices.")
    alpha: Positive = Field(default=32, description="The adapter's output is multiplied by `alpha` / `rank`.")
    target_modules: list[str] | Literal["all-linear"] = Field(
        default="all-linear",
        description="The linear layers to adapt, by the ends of their names, such as `q_proj`. `all-linear` is all "
        "but the head; fused experts can't be adapted.",
    )


class Embodied(Section):
    """These fields apply only to a policy that acts in a simulator."""

    epochs: Count = Field(default=10, description="Passes over a step's transitions.")
    mini_batch_size: Count = Field(default=256, description="The most transitions in one optimizer step.")
    reward_scale: Positive = Field(
        default=1,
        description="Multiplies the rewards that are learnt from. Choose it so that values are about 1 to 10.",
    )
    discount: Share = Field(
        default=0.99, description="The discount for each chunk of actions. Only with `advantage: gae`."
    )
    gae_lambda: Share = Field(
        default=0.95,
        description="GAE's lambda: 0 looks one chunk ahead, and 1 takes the whole return. Only with `advantage: gae`.",
    )
    value_coefficient: NonNegative = Field(
        default=0.5, description="The weight of the value's squared error in the loss. Only with `advantage: gae`."
    )


class PolicyConfig(Section):
    model_server: ModelRef = Field(
        description="The model server that samples from the policy and takes its new weights. It must give token ids, "
        "or be an `action_model`."
    )
    model_name: str | None = Field(
        default=None,
        description="The model to train, if the trainer finds it at another path than the model server does. Without "
        "LoRA, its weights replace the sampler's before the first rollout.",
    )
    lora: Annotated[Lora | None, BeforeValidator(block_or_switch)] = Field(
        default=None,
        description="Trains a LoRA adapter instead of all weights: `true`, or a block. It needs the `lora` extra.",
    )
    freeze_vision_tower: bool = Field(
        default=False,
        description="Leaves a vision model's tower and projector as they are, and trains only its language model.",
    )
    embodied: Annotated[Embodied | None, BeforeValidator(block_or_switch)] = Field(
        default=None,
        description="Trains an `action_model` in a simulator: `true`, or a block. Fields about tokens, KL, LoRA and "
        "several devices are then refused.",
    )
    seed: int = Field(
        default=0,
        description="Fixes the order of tasks, the first weights of an adapter or a new network, and the embedded "
        "model's draws. Runs still drift apart through rounding.",
    )
