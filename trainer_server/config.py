"""The trainer's config. Its keys are flat, and each part declares its own beside the code that reads them."""

from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field, model_validator

from ng_core.config.capabilities import TrainingSetup
from ng_core.config.schema import Count, Operational, ServerConfig
from ng_core.config.settings import TrainSettings
from ng_core.datasets.options import DatasetOptions
from ng_core.jsontext import Json
from ng_core.routing import playing_agents
from trainer_server.backends.config import BackendConfig, OptimizerConfig
from trainer_server.backends.tinker.config import with_access
from trainer_server.best import BestConfig
from trainer_server.data.config import DataConfig
from trainer_server.distributed.config import RanksConfig
from trainer_server.policy_config import block_or_switch
from trainer_server.trackers import TrackersConfig
from trainer_server.weight_sync.config import WeightSyncConfig

# A report stands alone, and may be on a completion from several versions ago. Users' text is kept in one file.
_WITH_FEEDBACK: Json = {"sources": {}, "advantage": "reinforce_plus_plus", "loss": "decoupled_ppo", "save_episodes": 0}
# What goes with a loss, unless it is set. GSPO's ratio is a mean over a sequence, and so stays far closer to 1.
_WITH_LOSS: dict[str, Json] = {
    "gspo": {"clip_low": 3e-4, "clip_high": 4e-4, "average": "sequence"},
    "cispo": {"clip_high": 4},
}


def _of_tinker(fields: Json, variables: Json) -> Json:
    """The trainer uses the same service as its policy, with the same key."""
    block = fields.get("tinker", {})
    if fields.get("backend") != "tinker" or not isinstance(block, dict):
        return {}
    return {"tinker": with_access(block, _policy_block(fields, variables))}


def _of_vla(fields: Json, variables: Json) -> Json:
    block = _policy_block(fields, variables)
    implementations = block.get("responses_api_models") if isinstance(block, dict) else None
    return {"embodied": {}, "vla": {}} if isinstance(implementations, dict) and "vla_model" in implementations else {}


def _policy_block(fields: Json, variables: Json) -> object:
    """It has not been checked yet."""
    reference = fields.get("model_server")
    return variables.get(str(reference.get("name") if isinstance(reference, dict) else reference))


# pydantic lists fields from the last base to the first. `ServerConfig` must be last, or a fingerprint would take the
# fields of the parts after it for those that every server has.
class TrainerConfig(
    TrackersConfig,
    BestConfig,
    WeightSyncConfig,
    RanksConfig,
    BackendConfig,
    OptimizerConfig,
    DataConfig,
    ServerConfig,
):
    shared_settings: ClassVar[tuple[str, ...]] = (
        *TrainSettings.model_fields,
        *DatasetOptions.model_fields,
        *("seed", "output_dir", "overwrite", "responses_create_params", "max_attempts", "num_samples_in_parallel"),
    )

    max_steps: Annotated[Count, Operational] = Field(
        default=100, description="Steps to train. Raising it extends a run that has finished."
    )
    validate_every: Annotated[Count | None, Operational] = Field(
        default=10,
        description="Steps between validations. There is always one before the first step and one after the last, and "
        "with `null` no other.",
    )

    @classmethod
    def fallbacks(cls, fields: Json, variables: Json) -> Json:
        """Without sources, it trains with the agent that `agent_name` names, else with all of them."""
        if block_or_switch(fields.get("feedback")) is not None:
            return {name: value for name, value in _WITH_FEEDBACK.items() if name not in fields}
        chosen = [str(variables["agent_name"])] if variables.get("agent_name") else playing_agents(variables)
        defaults = {"sources": {key: {"agent": key} for key in chosen}} | _WITH_LOSS.get(str(fields.get("loss")), {})
        defaults |= _of_vla(fields, variables)
        return {name: value for name, value in defaults.items() if name not in fields} | _of_tinker(fields, variables)

    def compute_device(self) -> str:
        if self.backend == "megatron" and self.device == "auto":
            return "cuda"
        return "cpu" if self.backend == "tinker" else self.device

    @property
    def has_ranks(self) -> bool:
        """Whether processes of their own compute the gradient. Megatron needs a process group even for one."""
        return self.ranks * self.nodes > 1 or self.backend == "megatron"

    def training_setup(self) -> TrainingSetup:
        return TrainingSetup(
            policy=self.model_server.name,
            folder=self.folder,
            subfolder=Path(self.experiment_name, self.trial_name),
            overwrites=self.overwrite,
            only_checks=self.check,
            is_embodied=bool(self.embodied),
            is_supervised=self.is_supervised,
            takes_feedback=bool(self.feedback),
            weight_sync=self.weight_sync,
            nodes=self.nodes,
            rank_multiple=self.megatron.rank_multiple,
        )

    def extras(self) -> dict[str, str]:
        extras = (
            {"gymnasium": "torch numpy safetensors"} if self.embodied else {"local": "torch transformers llguidance"}
        )
        if self.vla:
            extras = {"vla": "torch torchvision transformers"}
        if self.backend == "megatron":
            extras["megatron"] = "megatron"
        if self.backend == "tinker":
            extras = {"tinker": "torch tinker"}
        elif self.lora:
            extras["lora"] = "peft"
        return extras | {name: name for name in self.trackers}

    @model_validator(mode="after")
    def _one_process(self) -> "TrainerConfig":
        if self.replicas > 1:
            raise ValueError("a trainer is one process, so replicas must be 1")
        return self
