"""What a server's config declares to launchers and to other servers' configs, which can't import its class."""

from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path


class Capability(Enum):
    """A server has none of these unless it declares them."""

    # A model that turns a simulator's observations into actions.
    GIVES_ACTIONS = auto()
    # One of those that is a vision-language-action model, and one of these that has an action expert.
    IS_VLA = auto()
    HAS_ACTION_EXPERT = auto()
    # A model that takes new weights over torch.distributed.
    TAKES_BROADCASTS = auto()
    # A model whose weights Tinker keeps.
    SAMPLES_ON_TINKER = auto()
    # A model or a trainer that users' editors call, with the feedback token.
    SERVES_EDITORS = auto()
    # A resources server that steps a vector of simulated environments.
    SIMULATES = auto()
    # A resources server that offers the tools of MCP servers.
    OFFERS_MCP_TOOLS = auto()
    # An agent whose training rollouts may end in the middle of an episode.
    CUTS_EPISODES = auto()


@dataclass(frozen=True)
class EngineSetup:
    """A model server samples from engines that are processes of their own."""

    # How many it launches. With 0, they run elsewhere.
    launched: int
    # The user's flags for each of them.
    arguments: tuple[str, ...]
    # The user gives them GPUs by `CUDA_VISIBLE_DEVICES`.
    names_gpus: bool = False


@dataclass(frozen=True)
class TrainingSetup:
    """A trainer says this of its run. The defaults are those of a server that says nothing."""

    # The key of the model server that is trained.
    policy: str | None = None
    folder: Path | None = None
    # The run's place in a folder of results, where no `output_dir` names its own.
    subfolder: Path = Path()
    overwrites: bool = False
    only_checks: bool = False
    is_embodied: bool = False
    is_supervised: bool = False
    takes_feedback: bool = False
    weight_sync: str | None = None
    nodes: int = 1
    # Its ranks on all nodes must be a multiple of this, which `auto` honours.
    rank_multiple: int = 1
