"""The trainer's fields that turn rewards into advantages, and advantages into a loss."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from ng_core.config.schema import Count, Positive, Section, name_or_code
from trainer_server.objectives.advantages import ESTIMATORS, GAE
from trainer_server.policy_config import NonNegative, PolicyConfig, Share

# These learn from given replies, and not from rollouts.
SUPERVISED_LOSSES = ("sft", "dpo")
BUILT_IN_LOSSES = ("ppo", "decoupled_ppo", "gspo", "cispo", *SUPERVISED_LOSSES)
AboveOne = Annotated[float, Field(gt=1, allow_inf_nan=False)]


class Critic(Section):
    """These fields apply to a language model with `advantage: gae`."""

    gae_lambda: Share = Field(
        default=1,
        description="GAE's lambda for each token: 0 trusts the next token's value, and 1 takes the whole return.",
    )
    value_coefficient: NonNegative = Field(
        default=0.5, description="The weight of the value's squared error in the loss."
    )
    learning_rate: Positive = Field(default=3e-3, description="The constant learning rate of the value head.")


class OverlongPenalty(Section):
    max_tokens: Count = Field(description="A trajectory that has sampled this many tokens gets the whole penalty.")
    buffer_tokens: Count = Field(description="The penalty rises linearly from 0 over this many tokens before that.")
    factor: Positive = Field(default=1, description="The whole penalty, which is taken off the reward.")

    def of(self, tokens: int) -> float:
        excess = tokens - (self.max_tokens - self.buffer_tokens)
        return self.factor * min(max(excess / self.buffer_tokens, 0), 1)

    @model_validator(mode="after")
    def _buffer_fits(self) -> "OverlongPenalty":
        if self.buffer_tokens > self.max_tokens:
            raise ValueError("buffer_tokens can't be more than max_tokens")
        return self


class ObjectiveConfig(PolicyConfig):
    advantage: Annotated[str, name_or_code([*ESTIMATORS, GAE])] = Field(
        default="grpo",
        description="How returns become advantages: `grpo`, `grpo_no_std`, `rloo`, `reinforce_plus_plus`, "
        "`reinforce_plus_plus_baseline`, `raw`, `gae` (with a critic), or your own `file.py:name`. With "
        "`feedback` it is `reinforce_plus_plus` unless you set it.",
    )
    critic: Critic = Field(
        default_factory=Critic, description="How a language model's values are learnt and used with `advantage: gae`."
    )
    overlong_penalty: OverlongPenalty | None = Field(
        default=None,
        description="DAPO's penalty for long replies. It changes what is learnt from, and no reward that is reported.",
    )
    mask_cut_replies: bool = Field(
        default=False,
        description="A rollout that a limit on tokens has cut carries no loss. Its reward still counts in its group.",
    )
    reward_coefficient: NonNegative = Field(
        default=1, description="The weight of the advantage that comes from rewards. With 0, only a `teacher` counts."
    )
    teacher_coefficient: NonNegative = Field(
        default=1,
        description="Each token's advantage gains this times its `teacher`'s log-prob less the sampler's.",
    )
    turn_discount: Share | None = Field(
        default=None,
        description="A turn's return is its reward plus this times the next turn's return. If unset, the verifier's "
        "field of this name, else 1.",
    )
    loss: Annotated[str, name_or_code(BUILT_IN_LOSSES)] = Field(
        default="ppo",
        description="`ppo` clips the ratio to the sampler's probability; `decoupled_ppo`, for asynchronous runs, clips "
        "that to the step's starting weights and weighs each token by start / sampler; `gspo` clips a whole "
        "sequence's ratio; `cispo` caps a token's weight and keeps its gradient; `sft` and `dpo` learn from chats and "
        "preference pairs without rollouts; or your own `file.py:name`. With `feedback` it is `decoupled_ppo` "
        "unless you set it.",
    )
    clip_low: Annotated[float, Field(gt=0, le=1)] = Field(
        default=0.2,
        description="The probability ratio is clipped below at 1 minus this. With `gspo` it is 0.0003 unless you set "
        "it, and `cispo` has no lower clip.",
    )
    clip_high: Positive = Field(
        default=0.2,
        description="The probability ratio is clipped above at 1 plus this. Unless you set it, it is 0.0004 with "
        "`gspo` and 4 with `cispo`.",
    )
    dual_clip: AboveOne | None = Field(
        default=None, description="Caps a token's loss at this times its absolute advantage."
    )
    importance_cap: AboveOne = Field(
        default=5, description="The most that `decoupled_ppo` and `gspo` weigh a token by start / sampler."
    )
    drop_above_cap: bool = Field(
        default=False, description="Drops a token whose weight is above `importance_cap`, instead of capping it."
    )
    kl_coefficient: NonNegative = Field(
        default=0,
        description="The weight in the loss of the KL divergence from the starting model. Above 0 and without LoRA, "
        "it keeps a second model in memory.",
    )
    kl_estimator: Literal["k1", "k2", "k3"] = Field(
        default="k3",
        description="With d the log-ratio of policy to starting model, `k1` is d, `k2` is d² / 2, and `k3` is "
        "exp(-d) + d - 1. `k1` takes the gradient of `k2`, since its own ignores the starting model.",
    )
    entropy_coefficient: NonNegative = Field(
        default=0, description="The policy's entropy times this is taken off the loss, which rewards exploring."
    )
    average: Literal["token", "sequence", "constant"] = Field(
        default="token",
        description="`token` averages the loss over a mini-batch's tokens, and `sequence` within each trajectory and "
        "then over them; with `gspo` it is `sequence` unless you set it. `constant` counts `average_length` tokens for "
        "each trajectory. Groups that are skipped for having no advantage still count.",
    )
    average_length: Count = Field(
        default=1024, description="With `average: constant`, what each trajectory's summed loss is divided by."
    )
    dpo_beta: Positive = Field(
        default=0.1, description="With `loss: dpo`, the scale of the log-ratios to the starting model."
    )
    mini_batches: Count = Field(
        default=1,
        description="Optimizer steps in one step, each on whole groups. It can't be more than `groups_per_step`, or "
        "with `feedback` than `reports_per_step`.",
    )

    @property
    def is_supervised(self) -> bool:
        return self.loss in SUPERVISED_LOSSES

    @property
    def has_value_head(self) -> bool:
        return self.advantage == GAE and not self.embodied

    @property
    def needs_reference(self) -> bool:
        return bool(self.kl_coefficient) or self.loss == "dpo"
