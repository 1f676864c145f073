"""Which vision-language-action model a server runs, and how it meets a simulator. Importing this loads no torch."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, FiniteFloat

from ng_core.config.schema import Count, Positive, Section
from ng_core.config.tree import KeyPath
from ng_core.protocol.arrays import Spaces

Family = Literal["pi0", "pi05", "smolvla", "openvla", "openvla_oft"]
FLOW_FAMILIES = ("pi0", "pi05", "smolvla")
_OF_FLOW = ("flow", "state")
_OF_TOKENS = ("temperature", "unnorm_key", "crop_area")


class Flow(Section):
    """How a flow-matching policy explores. At temperature 0 it follows the plain ODE instead."""

    method: Literal["sde", "noise"] = Field(
        default="sde",
        description="`sde` makes one random denoising step noisy. `noise` makes all of them noisy, by a learnt amount.",
    )
    steps: Count | None = Field(default=None, description="Denoising steps. Unset, they are the model's own.")
    noise_level: Positive = Field(default=0.5, description="The scale of that one step's noise, with `sde`.")


class NewModel(Section):
    """A small model of the family's real architecture, with random weights."""

    hidden_size: Annotated[Count, Field(multiple_of=16)] = Field(default=64, description="The width of its layers.")
    layers: Count = Field(default=2, description="The depth of its language model and action expert.")
    image_size: Annotated[Count, Field(multiple_of=16)] = Field(default=32, description="The side of its pictures.")
    words: list[Annotated[str, Field(min_length=1)]] = Field(
        default_factory=list, description="Texts that are one token each. All other text takes a token for each byte."
    )


class VlaFields(Section):
    family: Family = Field(
        description="`pi0`, `pi05` and `smolvla` match flows. `openvla` samples action tokens one by one, and "
        "`openvla_oft` a chunk of them from one pass."
    )
    model_name: str | None = Field(default=None, description="The checkpoint, as a Hub name or a folder.")
    revision: str | None = Field(
        default=None, description="The Hub commit or branch of `model_name`. Unset, it is the latest."
    )
    new_model: NewModel | None = Field(
        default=None, description="In the place of `model_name`, a small model with random weights. Not for SmolVLA."
    )
    cameras: dict[str, str] = Field(
        min_length=1, description="Each of the model's picture inputs that is used, with the simulator's camera for it."
    )
    state: list[str] | Literal["all"] = Field(
        default="all",
        description="The parts of the simulator's state that a flow-matching policy gets, in its order, or `all`.",
    )
    chunk_size: Count = Field(
        default=1,
        description="Actions that are played from one observation. A flow-matching policy may predict more. For "
        "`openvla_oft` it must be the number that the model was trained with.",
    )
    gripper: Literal["as_is", "opens_at_minus_1", "opens_at_1"] = Field(
        default="as_is",
        description="For a model whose last action is 0 to close the gripper and 1 to open it, as OpenVLA's is: at "
        "which of -1 and 1 the simulator opens it.",
    )
    flow: Flow = Field(default_factory=Flow, description="How a flow-matching policy explores.")
    tokenizer: str | None = Field(
        default=None,
        description="For a checkpoint of π0 or π0.5 without a processor, such as LeRobot's: the Hub name or folder of "
        "PaliGemma's tokenizer.",
    )
    statistics: dict[str, list[FiniteFloat]] = Field(
        default_factory=dict,
        description="In the place of the checkpoint's. π0 takes `state_mean`, `state_std`, `actions_mean` and "
        "`actions_std`. π0.5 also takes `state_q01` and so on, which win over those. A token policy takes "
        "`actions_q01` and `actions_q99`. Not for SmolVLA.",
    )
    temperature: Positive = Field(default=1, description="The temperature at which a token policy explores.")
    unnorm_key: str | None = Field(
        default=None,
        description="The data set whose action statistics a token policy uses. Unset, the checkpoint must have one.",
    )
    crop_area: Annotated[float, Field(gt=0, le=1)] = Field(
        default=1,
        description="The share of a picture, around its centre, that a token policy sees. Write 0.9 for a checkpoint "
        "that was trained on random crops.",
    )

    @property
    def is_flow(self) -> bool:
        return self.family in FLOW_FAMILIES

    def misfits(self) -> Iterator[tuple[KeyPath, str]]:
        if (self.model_name is None) == (self.new_model is None):
            yield ("model_name",), "give either this or new_model"
        if self.new_model and self.family == "smolvla":
            yield ("new_model",), "can't make a SmolVLA; name a checkpoint in model_name"
        if self.statistics and self.unnorm_key:
            yield ("statistics",), "give either this or unnorm_key"
        idle = [*_OF_TOKENS] if self.is_flow else [*_OF_FLOW, "tokenizer"]
        if self.family == "smolvla":
            idle += ["tokenizer", "statistics"]
        for name in self.model_dump(include=set(idle), exclude_defaults=True):
            yield (name,), f"does not apply to {self.family}"
        if self.flow.method == "noise" and self.flow.noise_level != Flow().noise_level:
            yield ("flow", "noise_level"), "applies only with the method sde"


class VlaBlueprint(VlaFields):
    """All that it takes to build the same policy again."""

    spaces: Spaces
    # The actions that the model predicts at once, and the size of the state that it takes. A loaded one knows these.
    horizon: int = 0
    state_size: int = 0
