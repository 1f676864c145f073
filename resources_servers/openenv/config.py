"""Which OpenEnv environment to run, how the model acts in it, and which tasks it has."""

import re
from importlib.metadata import packages_distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, SecretStr, field_validator, model_validator

from ng_core import EnvironmentConfig, Operational
from ng_core.config.schema import Count, Url, Whole
from ng_core.jsontext import Json
from resources_servers.openenv.folders import installed_folder, runs_the_models_code

# Each split draws from its own range of seeds. Both fit numpy's 32 bits.
_SEEDS_PER_SPLIT = 2**30

Seed = Annotated[Whole, Field(lt=_SEEDS_PER_SPLIT // 2)]
Size = Annotated[Count, Field(le=_SEEDS_PER_SPLIT // 2)]


class OpenEnvConfig(EnvironmentConfig):
    """An OpenEnv environment, which is launched here or already runs at a URL."""

    env_path: Path | None = Field(
        default=None, description="The folder of an environment to launch. It holds `server/app.py` or `openenv.yaml`."
    )
    env_name: str | None = Field(
        default=None, pattern=r"^\w+$", description="The installed package of an environment to launch."
    )
    env_url: Url | None = Field(default=None, description="The address of an environment that is already running.")
    env_headers: dict[str, SecretStr] = Field(
        default_factory=dict, description="Headers for each request to `env_url`. Their values are never shown."
    )
    max_sessions: Annotated[Count, Operational] = Field(
        default=64, description="The most episodes at once. Further rollouts wait, for at most half of `timeout`."
    )

    instructions: str | None = Field(default=None, description="A system message that comes before each episode.")
    reply_field: str | None = Field(
        default=None,
        description="The field of the action that takes the model's reply as text. Unset, the model acts by calling "
        "tools.",
    )
    hidden_fields: list[str] = Field(
        default_factory=list, description="Fields of an observation that the model does not see, such as `metadata`."
    )
    mistake_pattern: str | None = Field(
        default=None,
        min_length=1,
        description="A regular expression. An exception in the environment whose message has a match is told to the "
        "model as its mistake. Any other exception fails the rollout.",
    )
    reward: Literal["sum", "last"] = Field(
        default="sum", description="Whether an episode gets the sum of its steps' rewards, or only the last one."
    )
    unfinished_reward: float = Field(
        default=0, allow_inf_nan=False, description="What is added if an episode stops before the environment is done."
    )

    reset_args: Json = Field(default_factory=dict, description="Arguments of `reset`, beside each task's `seed`.")
    validation_reset_args: Json = Field(
        default_factory=dict, description="Further arguments of `reset` for validation tasks, such as `{split: test}`."
    )
    seed: Seed = Field(default=0, description="The number from which the seeds of generated tasks count up.")
    train_size: Size = Field(default=1000, description="How many training tasks are generated.")
    validation_size: Size = Field(default=50, description="How many validation tasks are generated.")

    @field_validator("mistake_pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"is no regular expression: {error}") from None
        return pattern

    @field_validator("reset_args", "validation_reset_args")
    @classmethod
    def _leaves_the_seed(cls, arguments: Json) -> Json:
        if "seed" in arguments:
            raise ValueError("can't hold 'seed', because each task has its own")
        return arguments

    @model_validator(mode="after")
    def _one_environment(self) -> "OpenEnvConfig":
        if sum(source is not None for source in (self.env_path, self.env_name, self.env_url)) > 1:
            raise ValueError("takes only one of env_path, env_name and env_url")
        return self

    @classmethod
    def choices(cls) -> dict[str, list[str]]:
        """The installed environments that can be launched. OpenEnv names their distributions `openenv-NAME`."""
        if not find_spec("openenv"):
            return {"env_name": []}
        packages = packages_distributions().items()
        named = (package for package, owners in packages if any(re.match(r"openenv[-_]", owner) for owner in owners))
        folders = {package: folder for package in named if (folder := installed_folder(package))}
        return {"env_name": sorted(package for package, folder in folders.items() if not runs_the_models_code(folder))}

    def extras(self) -> dict[str, str]:
        return {"openenv": "openenv"} if self.env_path or self.env_name else {}

    def seeds(self, split: str) -> range:
        if split == "train":
            return range(self.seed, self.seed + self.train_size)
        first = _SEEDS_PER_SPLIT + self.seed
        return range(first, first + self.validation_size)
