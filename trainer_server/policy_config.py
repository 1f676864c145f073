"""The trainer's fields that say which policy is trained. The other parts of its config build on these."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from ng_core.config.schema import Code, Count, File, ModelRef, Operational, Positive, Section
from ng_core.jsontext import Json

NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]


def block_or_switch(value: Any) -> Any:
    """Read `true` as a block with its defaults, and `false` as no block."""
    if isinstance(value, bool):
        return {} if value else None
    return value


def _code_or_folder(name: str) -> str:
    return Code(name) if ".py:" in name else File(name)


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


class WarmStart(Section):
    """The policy imitates demonstrations before its first validation and its first rollout."""

    demonstrations: Annotated[str, Field(min_length=1), AfterValidator(_code_or_folder)] = Field(
        description="The folder of a LeRobot data set, or `file.py:name` of a function that yields episodes."
    )
    kwargs: Json = Field(default_factory=dict, description="Arguments of that function.")
    columns: dict[str, str] = Field(
        default_factory=dict,
        description="The data set's column for a camera, for `state` or for `action`, where that is not "
        "`observation.images.CAMERA`, `observation.state` or `action`.",
    )
    steps: Count = Field(default=1000, description="Optimizer steps.")
    batch_size: Count = Field(default=32, description="Observations in each.")
    learning_rate: Positive = Field(
        default=2.5e-5, description="The peak. It rises over the first twentieth of the steps, and falls as a cosine."
    )


class Vla(Section):
    """These fields apply only to a `vla_model`."""

    trains: Literal["auto", "expert", "all"] = Field(
        default="auto",
        description="Which weights learn, or with `lora` get an adapter. `auto` is the action expert of a "
        "flow-matching policy, and all of a token policy.",
    )
    ratio: Literal["chunk", "action", "token"] = Field(
        default="chunk",
        description="What has one probability ratio and is clipped as one. A token is one number of an action.",
    )
    micro_batch_size: Annotated[Count, Operational] = Field(
        default=16, description="The most observations in one pass, on each rank. Lower it to save memory."
    )
    head_learning_rate: Positive = Field(default=1e-4, description="That of the value's and the noise's heads.")
    warm_start: WarmStart | None = Field(default=None, description="Imitation, before reinforcement learning.")


class PolicyConfig(Section):
    model_server: ModelRef = Field(
        description="The model server that samples from the policy and takes its new weights. It must give token ids, "
        "or be an `action_model` or a `vla_model`."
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
        description="Trains a policy in a simulator: `true`, or a block. Fields about tokens and KL are then refused, "
        "and for an `action_model` those about LoRA and several devices too.",
    )
    vla: Annotated[Vla | None, BeforeValidator(block_or_switch)] = Field(
        default=None,
        description="Trains a `vla_model`: `true`, or a block. This and `embodied` are on for a policy that is one.",
    )
    seed: int = Field(
        default=0,
        description="Fixes the order of tasks, the first weights of an adapter or a new network, and the embedded "
        "model's draws. Runs still drift apart through rounding.",
    )
